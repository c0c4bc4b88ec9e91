"""What a job that has ended says of itself: the result for its caller, and the summary for its directory."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from fedctl.errors import JobCancelledError
from fedctl.model import FLModel
from fedctl.plan import Plan
from fedctl.session import Session
from fedctl.spec import FORMAT_VERSION


@dataclass
class Result:
    """``model`` is the last one saved, ``history`` the lines of history.jsonl, and ``path`` the run directory."""

    model: FLModel
    history: list[dict[str, Any]]
    path: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """The last round's."""
        return self.history[-1]["metrics"] if self.history else {}


def summarise(
    plan: Plan, history: list[dict[str, Any]], session: Session | None, failure: BaseException | None
) -> dict[str, Any]:
    cancelled = isinstance(failure, JobCancelledError | KeyboardInterrupt)
    tally = vars(session.exchange.tally) if session else {}
    tasks = {outcome: tally.get(outcome, 0) for outcome in ("results", "failed", "lost", "empty")}
    return {
        "format_version": FORMAT_VERSION,
        "name": plan.spec.name,
        "status": "cancelled" if cancelled else "failed" if failure else "completed",
        "error": None if cancelled or failure is None else str(failure) or repr(failure),
        "resumable": plan.workflow.resumable,
        "rounds": len(history),
        "metrics": history[-1]["metrics"] if history else {},
        "best": session and session.progress.goals.best,
        "tasks": None if plan.workflow.confidential else tasks,
        "versions": {"fedctl": version("fedctl"), "torch": str(torch.__version__), "python": platform.python_version()},
    }
