"""Writes checkpoints and models off the job's thread, and reads back the newest whole checkpoint."""

import contextlib
import json
import math
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fedctl.capture import Capture
from fedctl.errors import JobError, SpecError
from fedctl.events import EventLog
from fedctl.executor import Executor
from fedctl.hoststate import single_threaded
from fedctl.rundir import RunDirectory, write_atomically
from fedctl.spec import FORMAT_VERSION
from fedctl.values import plain_part, to_tensors

_KEPT = 2
# The most of a run's wall time that taking captures, and writing them, may cost.
_CAPTURE_SHARE = 0.01
_WRITE_SHARE = 0.03
# The job allocates around the models that a write holds on to, and the executor's pools would keep that memory.
_WORTH_RETURNING = 64 << 20


class _ChecksumError(Exception):
    pass


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def checkpoint_files(run: Path) -> list[Path]:
    """Newest first."""
    return sorted((run / "checkpoint").glob("[0-9]*.safetensors"), reverse=True)


def read_newest(run: Path, history_lines: float = math.inf) -> tuple[dict[str, Tensor] | None, list[str]]:
    """The newest whole checkpoint that the history reaches, if any, and what was wrong with each newer one."""
    files, damaged = checkpoint_files(run), []
    for path in files:
        try:
            tensors = _read(path)
        except (safetensors.SafetensorError, OSError, _ChecksumError) as error:
            damaged.append(f"{path} is not a whole checkpoint ({error})")
            continue
        if (needed := plain_part(tensors, "history_lines")) <= history_lines:
            return tensors, damaged
        damaged.append(f"{path} follows {needed} rounds, but history.jsonl has only {history_lines} whole lines")
    # Before a run's only checkpoint comes its beginning. Any other damage is not for fedctl to write over.
    if files and not (len(files) == 1 and _begins_as_safetensors(files[0])):
        raise SpecError("; ".join([*damaged, f"delete {run / 'checkpoint'} to start again from the beginning"]))
    return None, damaged


def _read(path: Path) -> dict[str, Tensor]:
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if (version := metadata.get("format_version", "")).isdecimal() and int(version) > FORMAT_VERSION:
            raise SpecError(f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade fedctl")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata.get("crc32") != _checksum(tensors):
        raise _ChecksumError("its checksum is wrong")
    return tensors


def _begins_as_safetensors(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return b'{"'.startswith(file.read(10)[8:])
    return False


class Checkpointer:
    """Keeps a recent capture in memory, so that an interrupted job can store its last round at once."""

    def __init__(self, directory: RunDirectory, every_seconds: float, executor: Executor, events: EventLog) -> None:
        self._directory, self._every, self._executor, self._events = directory, every_seconds, executor, events
        self._writer: threading.Thread | None = None
        self._writing: Future[tuple[int | None, float]] | None = None
        self._unwritten: Capture | None = None
        self._written_states: Mapping[int, bytes] | None = None
        self._pins_much = False
        self._next_capture, self._next_write = 0.0, time.monotonic() + every_seconds

    def between_rounds(self, capture: Callable[[], Capture], force: bool = False) -> None:
        now = time.monotonic()
        if self._writing and (self._writing.done() or not self._every):
            self._finish_writing()
            if self._every and self._pins_much:
                self._executor.cleanup_memory()
        is_due = now >= self._next_write and self._writing is None if self._every else True
        if is_due or force or now >= self._next_capture:
            start = time.thread_time()  # which other programs' load does not stretch
            self._unwritten = capture()
            self._next_capture = now + (time.thread_time() - start) / _CAPTURE_SHARE
        if is_due and self._unwritten:
            self._pins_much = self._unwritten.bytes_in_flight() > _WORTH_RETURNING
            self._start_writing(self._unwritten)
            self._next_write = now + self._every

    def _start_writing(self, capture: Capture) -> None:
        # Not a ThreadPoolExecutor, which takes no work once a host's main thread has returned.
        future: Future[tuple[int | None, float]] = Future()

        def write() -> None:
            try:
                future.set_result(self._write(capture))
            except BaseException as error:
                future.set_exception(error)

        self._writer = threading.Thread(target=write, name="fedctl-checkpoint")
        self._writer.start()
        self._writing, self._unwritten = future, None

    def _finish_writing(self) -> None:
        if self._writer is not None and self._writer.is_alive():
            self._writer.join()
        writing, self._writing = self._writing, None
        if writing is not None:
            self._note_written(*writing.result())

    def _note_written(self, rounds: int | None, seconds: float) -> None:
        self._next_write = max(self._next_write, time.monotonic() + seconds / _WRITE_SHARE)
        if rounds is not None:
            self._events.emit("checkpoint_written", level="debug", rounds=rounds, seconds=round(seconds, 6))

    def close(self, final: Capture) -> None:
        """Store the last round's checkpoint, and the final models."""
        try:
            self._finish_writing()
        finally:
            last, self._unwritten = self._unwritten or final, None
            last.models, last.best = final.models, final.best
            self._note_written(*self._write(last))

    def _write(self, capture: Capture) -> tuple[int | None, float]:
        start = time.monotonic()
        try:
            with single_threaded():
                self._directory.write_models(capture.models, capture.best)
                if capture.job is not None:
                    self._write_checkpoint(capture, capture.job["history_lines"])
        except (OSError, safetensors.SafetensorError) as error:
            raise JobError(f"cannot write to {self._directory.path}: {error}") from None
        return capture.job["history_lines"] if capture.job else None, time.monotonic() - start

    def _write_checkpoint(self, capture: Capture, rounds: int) -> None:
        tensors = to_tensors(capture.to_value())
        metadata = {"format_version": str(FORMAT_VERSION), "crc32": _checksum(tensors)}
        path = self._directory.path / "checkpoint" / f"{rounds:012d}.safetensors"
        self._directory.sync_history()
        write_atomically(path, lambda temporary: safetensors.torch.save_file(tensors, temporary, metadata))
        files = checkpoint_files(self._directory.path)
        kept = files[files.index(path) :][:_KEPT]  # any newer ones were found damaged on resume
        for other in set(files) - set(kept):
            other.unlink()
        if self._written_states is not None:
            self._executor.checkpointed(self._written_states)
        self._written_states = capture.states if self._executor.wall_clock else None
