"""Brings the job's own files to nodes that do not share the host's disk."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedctl import Component, JobCode, Problem, SpecError, Workload

MAX_BYTES = 512 << 20
_NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "events.jsonl")  # environments and run directories


@dataclass
class JobFolder:
    code: JobCode
    files: dict[str, bytes]

    @classmethod
    def gather(cls, workload: Workload, patterns: Sequence[str]) -> "JobFolder":
        """The Python files, if the job uses any, and the files that match the patterns."""
        code, trainers = workload.code, (workload.trainer, *workload.own_trainers.values())
        uses_modules = code.package in sys.modules or any(getattr(t.target, "names_code", False) for t in trainers)
        paths = set(_sources(code.base) if uses_modules else ())
        for pattern in patterns:
            matches = [path for match in code.base.glob(pattern) for path in (match, *match.rglob("*"))]
            if not matches:
                raise SpecError([Problem("executor.files", f"{pattern!r} matches nothing in {code.base}")])
            paths.update(filter(Path.is_file, matches))
        if sum(path.stat().st_size for path in paths) > MAX_BYTES:
            message = f"the files to send exceed {MAX_BYTES >> 20} MB; put large data at one path on every node"
            raise SpecError([Problem("executor.files", message)])
        return cls(code, {str(path.relative_to(code.base)): path.read_bytes() for path in paths})

    def arrive(self, scratch: Path) -> JobCode:
        """The folder itself if this node sees the same files there, and otherwise a copy under ``scratch``."""
        base = self.code.base
        if base.is_dir() and all((base / n).is_file() and (base / n).read_bytes() == c for n, c in self.files.items()):
            return self.code
        copy = Path(tempfile.mkdtemp(prefix="fedctl-", dir=scratch))
        for name, content in self.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        return JobCode(copy, self.code.package, self.code.trusted)

    def relocate(self, workload: Workload, code: JobCode) -> None:
        """Point the workload at the copy, wherever it names something that was sent."""

        def moved(value: Any) -> Any:
            if isinstance(value, Component):
                value.options = moved(value.options)
            elif isinstance(value, Path) and value.is_relative_to(self.code.base):
                copy = code.base / value.relative_to(self.code.base)
                return copy if copy.is_file() or (copy.exists() and not value.exists()) else value
            elif type(value) is dict:
                return {key: moved(item) for key, item in value.items()}
            elif type(value) in (list, tuple):
                return type(value)(map(moved, value))
            elif isinstance(value, tuple):  # a data source, whose components change in place
                moved(list(value))
            return value

        vars(workload).update(moved(vars(workload)), code=code)


def _sources(base: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(base):
        if Path(folder) != base and any(mark in names or mark in subfolders for mark in _NOT_SOURCE):
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from filter(Path.is_file, (Path(folder, name) for name in names if name.endswith(".py")))
