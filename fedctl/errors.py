"""The errors that callers catch."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

MAX_PROBLEMS = 100


class Problem(NamedTuple):
    """One fault in a job, at a JSON path such as ``workflow.num_rounds``."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class SpecError(ValueError):
    """The job cannot run as written. ``errors`` holds every problem found."""

    def __init__(self, errors: str | Iterable[Problem]) -> None:
        self.errors = [Problem("", errors)] if isinstance(errors, str) else list(errors)
        super().__init__("\n".join(map(str, self.errors)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors,)


class Problems(list[Problem]):
    """Collects a job's problems, and raises them once there are more than anyone would read."""

    def append(self, problem: Problem) -> None:
        if len(self) >= MAX_PROBLEMS:
            raise SpecError([*self, Problem("", f"there are more problems, but only {MAX_PROBLEMS} are listed")])
        super().append(problem)

    def extend(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.append(problem)


class JobError(RuntimeError):
    """The job started and did not complete. ``path`` is its run directory."""

    path: Path | None = None


class JobCancelledError(JobError):
    """The job was cancelled."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The tail of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    folded = {name.casefold(): name for name in names}
    if close := difflib.get_close_matches(word[:200].casefold(), folded, n=1):
        return f"; did you mean {folded[close[0]]!r}?"
    return f"; expected one of {', '.join(names[:30])}" if names else ""


def missing_extra(extra: str) -> SpecError:
    """The error to raise when an optional dependency cannot be imported."""
    return SpecError(f"this needs the {extra!r} extra: in a checkout of fedctl, run pip install '.[{extra}]'")


def check_non_negative_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, but got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, but got {value}")
