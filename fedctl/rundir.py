"""The files of a run."""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import re
import secrets
import shutil
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from fedctl.errors import JobError, SpecError
from fedctl.layout import Layout
from fedctl.params import Params
from fedctl.tensorfile import FILE_DTYPES

_LOCK_ATTEMPTS = 40
_STAGING = ".partial"  # a folder, to catch a writer's own temporary files too


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically[T](path: Path, write: Callable[[Path], T]) -> T:
    """Whatever happens, ``path`` holds its old content or the whole new one. Writers may share a folder."""
    with _staging_in(path.parent) as staging:
        written = write(staging / path.name)
        _sync(staging / path.name)
        (staging / path.name).replace(path)
    _sync(path.parent)
    return written


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    """A place for one writer. Each holds a shared lock on the folder, so whoever is alone there can clear up."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING / secrets.token_hex(8)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _clear_if_alone(descriptor, staging.parent)  # what a killed writer left may be the room that this one needs
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        staging.mkdir(parents=True)
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        _clear_if_alone(descriptor, staging.parent)
        os.close(descriptor)


def _clear_if_alone(descriptor: int, stagings: Path) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(stagings, ignore_errors=True)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    def write(temporary: Path) -> None:
        safetensors.torch.save_file(tensors, temporary, metadata)
        # safetensors ignores the umask, and makes a file that only its owner can read.
        temporary.chmod(temporary.parent.stat().st_mode & 0o666)

    write_atomically(path, write)


def unsavable(layout: Layout) -> str | None:
    """Why a safetensors file cannot hold such a model, or None."""
    if "__metadata__" in layout.slots:
        return "safetensors reserves the key '__metadata__'"
    odd = (entry for entry in layout.entries if entry.dtype not in FILE_DTYPES)
    return next((f"safetensors cannot hold {entry.name!r}, which is {entry.dtype}" for entry in odd), None)


def save_params(params: Params, path: Path) -> None:
    """A whole state dict. Tied tensors are written under each name, so that a strict load works."""
    if reason := unsavable(params.layout):
        raise JobError(f"cannot write {path}: {reason}")
    tensors = {name: t.cpu().clone() if name in params.layout.aliases else t.cpu() for name, t in params.read().items()}
    save_tensors(tensors, path, {"format": "pt"})


def _is_history_line(line: object) -> bool:
    match line:
        case {"round": int(), "time": int() | float(), "elapsed": int() | float(), "metrics": dict()}:
            return True
    return False


def _is_unused(path: Path) -> bool:
    """Empty, or as a run leaves it that is killed before its job.json is in place."""
    return all(
        entry.name == _STAGING or (entry.name == "history.jsonl" and not entry.stat().st_size)
        for entry in path.iterdir()
    )


class RunDirectory:
    """Holds the directory's lock until ``close``. ``history`` mirrors history.jsonl."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.history: list[dict[str, Any]] = []
        self._written: dict[Path, tuple[int, int | None]] = {}
        self._history_file = (self.path / "history.jsonl").open("ab")
        for _ in range(_LOCK_ATTEMPTS):  # asking for a job's status holds the lock too, for an instant
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._history_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.005)
        self._history_file.close()
        raise SpecError(f"{self.path} is in use by a running job")

    @classmethod
    def create(cls, path: Path) -> Self:
        path.mkdir(parents=True, exist_ok=True)
        if _is_unused(path):
            self = cls(path)
            if _is_unused(path):  # a whole run may have passed while this one waited for the lock
                return self
            self.close()
        raise SpecError(f"{path} is not empty, and a run never overwrites: choose another, or resume it")

    @classmethod
    def create_under(cls, root: Path, name: str) -> Self:
        """A new directory, named after the job and the time."""
        slug = re.sub(r"\W+", "-", name).strip("-")[:40] or "job"
        stem = f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in itertools.count(1):
            path = root / (stem if number == 1 else f"{stem}-{number}")
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError:
                if not path.exists():  # it is the root that is in the way
                    raise
        return cls.create(path)

    @classmethod
    def reopen(cls, path: Path) -> Self:
        if not ((path / "job.json").is_file() and (path / "history.jsonl").is_file()):
            raise SpecError(f"{path} is not a run directory: it needs a job.json and a history.jsonl")
        self = cls(path)
        with (path / "history.jsonl").open("rb") as lines, contextlib.suppress(ValueError, RecursionError):
            whole = itertools.takewhile(lambda line: line.endswith(b"\n"), lines)
            for line in itertools.takewhile(_is_history_line, map(json.loads, whole)):  # up to any damage
                self.history.append(line)
        return self

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(value, indent=2) + "\n"
        write_atomically(self.path / name, lambda temporary: temporary.write_text(text, encoding="utf-8"))

    def drop_torn_event(self) -> None:
        with (self.path / "events.jsonl").open("ab+") as events:
            if events.seek(0, os.SEEK_END):
                with mmap.mmap(events.fileno(), 0) as content:
                    end = content.rfind(b"\n") + 1
                events.truncate(end)

    def append_history(self, line: dict[str, Any]) -> None:
        self._history_file.write(json.dumps(line).encode() + b"\n")
        self._history_file.flush()
        self.history.append(line)

    def truncate_history(self, count: int) -> None:
        with (self.path / "history.jsonl").open("rb") as lines:
            self._history_file.truncate(sum(map(len, itertools.islice(lines, count))))
        del self.history[count:]

    def sync_history(self) -> None:
        os.fsync(self._history_file.fileno())

    def write_models(self, models: Mapping[str | None, Params], best: Params | None) -> None:
        files = {self._model_path(name): params for name, params in models.items()}
        if best:
            files[self.path / "best.safetensors"] = best
        for path, params in files.items():
            if self._written.get(path) != (version := (params.version, params.fixed_version)):
                save_params(params, path)
                self._written[path] = version

    def _model_path(self, name: str | None) -> Path:
        if name is None:
            return self.path / "model.safetensors"
        return self.path / "models" / f"{urllib.parse.quote(name, safe=' ')}.safetensors"

    def close(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # a child that the host has forked would keep the lock
            fcntl.flock(self._history_file, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):  # a full disk has already failed the job
            self._history_file.close()
