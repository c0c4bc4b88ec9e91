"""The files in a run's checkpoint/ folder: writing one, keeping the last two, and finding the newest whole one."""

import contextlib
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from fedctl.checkpoint_format import Head, refused_if_invalid
from fedctl.errors import SpecError
from fedctl.rundir import save_tensors
from fedctl.spec import FORMAT_VERSION
from fedctl.statelog import StateLog, read_states, store_states
from fedctl.tensorfile import bytes_of, from_storable, to_storable
from fedctl.values import Decoder, to_tensors

_KEPT = 2
_NUMBER = "[0-9]" * 12
_STATES = re.compile(rf"({_NUMBER}\.states) ([0-9]{{1,19}}) ([0-9a-f]{{8}})")
_DAMAGE = (safetensors.SafetensorError, ValueError, TypeError, RuntimeError)  # the last two are torch's, for a shape


class Checkpoint(NamedTuple):
    path: Path
    head: Head
    contents: Decoder
    states: dict[int, bytes]


def checksum(tensors: Mapping[str, Tensor], states: str) -> str:
    total = zlib.crc32(states.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), total)
        total = zlib.crc32(bytes_of(tensor), total)
    return f"{total:08x}"


class CheckpointFolder:
    def __init__(self, run: Path) -> None:
        self._path = run / "checkpoint"
        # Checkpoints take turns with the logs, so that no damaged file can spoil both.
        self._logs: list[StateLog | None] = [None] * _KEPT

    def _files(self) -> list[Path]:
        """Newest first."""
        return sorted(filter(Path.is_file, self._path.glob(f"{_NUMBER}.safetensors")), reverse=True)

    def numbers(self) -> list[int]:
        """How many rounds each checkpoint follows, going by its name."""
        return [int(path.stem) for path in self._files()]

    def write(self, rounds: int, value: Any, states: Mapping[int, bytes], versions: Mapping[int, int]) -> None:
        path = self._path / f"{rounds:012d}.safetensors"
        self._path.mkdir(mode=0o700, exist_ok=True)  # clients' states can tell as much as their data
        try:
            log = store_states(states, versions, self._logs[0], path.with_suffix(".states")) if states else None
            named = f"{log.path.name} {log.size} {log.checksum:08x}" if log else ""
            tensors = to_storable(to_tensors(value))
            metadata = {"format_version": str(FORMAT_VERSION), "states": named, "crc32": checksum(tensors, named)}
            save_tensors(tensors, path, metadata)
            self._logs = [*self._logs[1:], log]
        finally:
            self._keep(self._files()[:_KEPT])

    def discard_after(self, checkpoint: Checkpoint | None) -> None:
        """Those that a resume passed over belong to a history that is about to be replaced."""
        self._keep([path for path in self._files() if checkpoint and path <= checkpoint.path])

    def _keep(self, files: list[Path]) -> None:
        kept = set(files)
        for path in files:
            with contextlib.suppress(*_DAMAGE), safetensors.safe_open(path, "pt", backend="pread") as file:
                kept.add(self._path / (file.metadata() or {}).get("states", "").partition(" ")[0])
        for path in [*self._files(), *self._path.glob(f"{_NUMBER}.states")]:
            if path not in kept:
                path.unlink()

    def newest(self, history_lines: int) -> tuple[Checkpoint | None, list[str]]:
        """The newest whole checkpoint that the history reaches, if any, and what was wrong with each newer one."""
        files, faults = self._files(), []
        may_restart = len(files) <= 1  # before a run's only checkpoint comes its beginning
        for path in files:
            with path.open("rb") as file:  # safetensors reports every failure to open as a missing file
                may_restart &= b'{"'.startswith(file.read(10)[8:])
            try:
                tensors, states = _read(path)
            except SpecError:
                raise
            except _DAMAGE as error:
                faults.append(f"{path} is not a whole checkpoint ({str(error)[:200]})")
                continue
            with refused_if_invalid(path):
                contents = Decoder(from_storable(tensors))
                keys = Head.model_fields.keys() & dict(contents.document["value"]["dict"]).keys()
                head = Head.model_validate(contents.entries(keys))
            if head.history_lines <= history_lines:
                return Checkpoint(path, head, contents, states), faults
            faults.append(
                f"{path} follows {head.history_lines} rounds, "
                f"but line {history_lines + 1} of history.jsonl is missing or damaged"
            )
            may_restart &= head.history_lines == history_lines + 1  # a job's end rewrites the last line
        if not may_restart:
            raise SpecError("; ".join([*faults, "repair that, or run its job.json anew in another directory"]))
        return None, faults


def _read(path: Path) -> tuple[dict[str, Tensor], dict[int, bytes]]:
    # Mapping the file would need a UTF-8 path, and would turn a read error into SIGBUS.
    with safetensors.safe_open(path, "pt", backend="pread") as file:
        metadata = file.metadata() or {}
        if (version := metadata.get("format_version", "")) != str(FORMAT_VERSION):
            if version.isdecimal() and int(version) > FORMAT_VERSION:
                raise SpecError(
                    f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade fedctl"
                )
            raise ValueError("it names no format")
        tensors = file.get_tensors()
    if metadata.get("crc32") != checksum(tensors, named := metadata.get("states", "")):
        raise ValueError("its checksum is wrong")
    if not named:
        return tensors, {}
    if not (log := _STATES.fullmatch(named)):
        raise ValueError("it names no log of states")
    return tensors, read_states(path.with_name(log[1]), int(log[2]), int(log[3], 16))
