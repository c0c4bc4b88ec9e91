"""Turns a job's events into the four calls that a tracker needs."""

import abc
import importlib.util
import json
from pathlib import Path
from typing import Any

from fedctl import Event, hookimpl, missing_extra
from fedctl_plugins.report.flat import scalars


class Tracker(abc.ABC):
    """The engine turns an exception from any of these into a warning, and sends the tracker nothing more."""

    def __init__(self, extra: str) -> None:
        if importlib.util.find_spec(extra) is None:
            raise missing_extra(extra)
        self._run = Path()
        self._described = False

    @hookimpl
    def on_event(self, event: Event) -> None:
        if event.type == "job_started":
            self._run, self._described = Path(event.data["path"]), False
            self.start(self._run, event.data["spec"])
        elif event.type in ("round_ended", "job_ended"):
            if not self._described:  # only by now does job.json hold the resolved options
                self._described = True
                spec = json.loads((self._run / "job.json").read_bytes())
                del spec["plugins"]  # whose options may hold a password
                self.describe(spec)
            if event.type == "round_ended":
                self.record(event.round or 0, scalars(event.data["metrics"]))
            else:
                self.finish(event.data["status"])

    @abc.abstractmethod
    def start(self, run: Path, spec: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def describe(self, spec: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def record(self, step: int, metrics: dict[str, float]) -> None:
        """A step comes again when a resume redoes it, and when the last round gains its test metrics."""

    @abc.abstractmethod
    def finish(self, status: str) -> None: ...
