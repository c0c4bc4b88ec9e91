"""What a host lets a spec ask for."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_NOT_ALLOWED = "which this host does not allow"


@dataclass(frozen=True)
class Policy:
    """Unless trusted: no code, no path outside the job's base, and only the allowed connections. Good for one job.

    Args:
        trusted: Allow everything.
        allow: The names of the components that may open connections.
        files: Whether an untrusted spec may name any file at all.
        runs: A folder of run directories, which stay out of reach even inside the base.
        objects: The host's own Python objects, each with its name in job.json, by their place in the job. Planning
            adds those that it meets, so that a resume can find them here again.
    """

    trusted: bool = True
    allow: Collection[str] = ()
    files: bool = True
    runs: Path | None = None
    objects: dict[str, tuple[str, Any]] = field(default_factory=dict, compare=False)

    def refusal(self, name: str, target: object) -> str | None:
        """Why a spec may not choose this registered component, if it may not."""
        if self.trusted:
            return None
        if getattr(target, "names_code", False):
            return f"{name!r} runs code that its options name, {_NOT_ALLOWED}"
        if getattr(target, "opens_connections", False) and name not in self.allow:
            return f"{name!r} opens connections, {_NOT_ALLOWED}"
        return None

    def own_object(self, place: str, written: Any) -> Any:
        """The host's object that a name in job.json stands for, or else what is written."""
        name, own = self.objects.get(place, (None, None))
        return own if isinstance(written, str) and written == name else written

    def confine(self, path: Path, base: Path) -> Path:
        """Where an untrusted path leads. Raises ValueError if it, or a link inside it, leads where it may not."""
        if not self.files:
            raise ValueError(f"{str(path)!r} names a file, but this host gave the job no folder")
        located = (base / path).resolve()
        pending, seen = [located], {located}
        while pending:
            reached = pending.pop()
            verb = "is" if reached == located else "holds a link to a place"
            if not reached.is_relative_to(base):
                raise ValueError(f"{str(path)!r} {verb} outside the job's folder, {_NOT_ALLOWED}")
            if self._exposes_runs(reached):
                raise ValueError(f"{str(path)!r} reaches other jobs' runs, {_NOT_ALLOWED}")
            pending += (targets := set(_link_targets(reached)) - seen)
            seen |= targets
        return located

    def confine_text(self, text: str, base: Path) -> None:
        """A component may open any string that it is given. So one that reads as a path is held to the same rules."""
        path = Path(text)
        if text.startswith(("/", "~/")) or ".." in path.parts or (text and os.path.lexists(base / path)):
            self.confine(path.expanduser(), base)

    def _exposes_runs(self, path: Path) -> bool:
        if self.runs is None or not (path.is_relative_to(self.runs) or self.runs.is_relative_to(path)):
            return False
        if self.runs.is_relative_to(path):
            return True
        top = self.runs / path.relative_to(self.runs).parts[0]
        return not top.exists() or (top / "history.jsonl").exists()  # what is not there yet may become a run


def _link_targets(folder: Path) -> Iterator[Path]:
    pending = [str(folder)] if folder.is_dir() else []
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield Path(entry.path).resolve()
                elif entry.is_dir():
                    pending.append(entry.path)
