"""Reads a run directory, which a job may still be writing."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from fedctl import SpecError
from fedctl_plugins.report.flat import scalars

OUTCOMES = ("completed", "lost", "failed", "abandoned", "unfinished")
COMPLETED, LOST, FAILED, ABANDONED, UNFINISHED = range(5)
_FAULTS = {"task_lost": LOST, "task_failed": FAILED, "task_abandoned": ABANDONED}
_CHUNK = 1 << 18
_FORMAT = 1
_SENT = np.dtype([("task", int), ("client", int), ("round", int), ("time", float), ("elapsed", float), ("bytes", int)])
_ENDED = np.dtype(
    [("task", int), ("outcome", int), ("staleness", int), ("time", float), ("elapsed", float), ("bytes", int)]
)


class Note(NamedTuple):
    """Something that went wrong."""

    kind: str
    round: int | None
    client: str
    message: str


class Run:
    """``sent`` and ``ended`` have one row for each task, in the order sent; work that a resume redid counts once."""

    def __init__(self, path: Path, label: str) -> None:
        if not ((path / "job.json").is_file() and (path / "history.jsonl").is_file()):
            raise SpecError(f"{path} is not a run directory: it needs a job.json and a history.jsonl")
        self.path, self.label = path, label
        self.clients: dict[str, int] = {}
        self.label_counts: dict[str, list[int]] = {}
        self.notes: list[Note] = []
        self.resumes = self.damaged_lines = 0
        self.sent, self.ended = np.empty(0, _SENT), np.empty(0, _ENDED)
        try:
            self.spec: dict[str, Any] = dict(json.loads((path / "job.json").read_bytes()))
            if self.spec.get("format_version", 1) > _FORMAT:
                raise ValueError(f"it has format {self.spec['format_version']}, which needs a later fedctl")
            self.summary: dict[str, Any] = {}
            with contextlib.suppress(FileNotFoundError):
                self.summary = dict(json.loads((path / "summary.json").read_bytes()))
            history = [line for lines in self._records("history.jsonl") for line in lines]
            self.metrics = [scalars(line["metrics"]) for line in history]
            self.last = {name: value for metrics in self.metrics for name, value in metrics.items()}
            self.axes = {key: np.array([line[key] for line in history], float) for key in ("round", "time", "elapsed")}
            with contextlib.suppress(FileNotFoundError):
                self._read_events()
        except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise SpecError(f"cannot read the run in {path}: {type(error).__name__}: {error}") from None
        self.axes["bytes"] = self._bytes_until(self.axes["elapsed"])

    @property
    def clock(self) -> str:
        """The job clock stands still in a simulation with no delays, and then only the wall clock tells anything."""
        return "time" if self.ended["time"].any() or self.axes["time"].any() else "elapsed"

    def _records(self, name: str) -> Iterator[list[Any]]:
        """Many lines at a time, which parses three times faster. A line that is still being written is left out."""
        with (self.path / name).open("rb") as file:
            while lines := file.readlines(_CHUNK):
                torn = not lines[-1].endswith(b"\n") and lines.pop()
                try:
                    yield from_json(b"[%s]" % b",".join(lines))
                except ValueError:
                    yield list(self._intact(lines))
                if torn:
                    return

    def _intact(self, lines: list[bytes]) -> Iterator[Any]:
        for line in lines:
            try:
                yield json.loads(line)
            except (ValueError, RecursionError):
                self.damaged_lines += 1

    def _read_events(self) -> None:
        sent_parts, ended_parts, clients = [self.sent], [self.ended], self.clients
        faults: list[tuple[float, Note]] = []
        sent: list[tuple[Any, ...]] = []
        ended: list[tuple[Any, ...]] = []

        def pack() -> None:
            for parts, rows, dtype in ((sent_parts, sent, _SENT), (ended_parts, ended, _ENDED)):
                parts.append(np.array(rows, dtype))
                rows.clear()

        for events in self._records("events.jsonl"):
            for e in events:
                kind = e["event"]
                if kind == "task_sent":
                    client = clients.setdefault(str(e["client"]), len(clients))
                    sent.append((e["task"], client, e["round"], e["time"], e["elapsed"], e["bytes"]))
                elif kind == "result_received":
                    ended.append((e["task"], COMPLETED, e["staleness"], e["time"], e["elapsed"], e["bytes"]))
                elif kind in _FAULTS:
                    ended.append((e["task"], _FAULTS[kind], 0, e["time"], e["elapsed"], 0))
                    why = str(e.get("error") or e.get("reason") or "")
                    faults.append(
                        (e["elapsed"], Note(f"task {OUTCOMES[_FAULTS[kind]]}", e["round"], str(e["client"]), why))
                    )
                elif kind == "job_resumed":
                    pack()
                    self.resumes += 1
                    last = self._checkpoint_time(e["rounds"])
                    sent_parts[:] = [part[part["task"] < e["next_task"]] for part in sent_parts]
                    ended_parts[:] = [p[(p["task"] < e["next_task"]) & (p["elapsed"] <= last)] for p in ended_parts]
                    faults = [fault for fault in faults if fault[0] <= last]
                else:
                    self._note(e)
            pack()
        self.notes += [note for _, note in faults]
        self._pair(np.concatenate(sent_parts), np.concatenate(ended_parts))

    def _checkpoint_time(self, rounds: int) -> float:
        """A resume sets the wall clock back to its checkpoint's, which came right after that many rounds."""
        times = [-math.inf, *self.axes["elapsed"]]
        return float(times[rounds]) if rounds < len(times) else math.inf

    def _note(self, event: dict[str, Any]) -> None:
        if event["event"] == "data_partitioned":
            self.label_counts = {name: list(map(int, counts)) for name, counts in event["label_counts"].items()}
        elif event["event"] == "job_ended" and event["error"]:
            self.notes.append(Note("job failed", event["round"], "", str(event["error"])))
        elif event["level"] in ("warning", "error"):
            message = str(event.get("message", event["event"]))
            self.notes.append(Note(event["level"], event["round"], str(event.get("client") or ""), message))

    def _pair(self, sent: NDArray[Any], ended: NDArray[Any]) -> None:
        self.sent, self.ended = sent, np.zeros(len(sent), _ENDED)
        self.ended["outcome"] = UNFINISHED
        for clock in ("time", "elapsed"):
            self.ended[clock] = max(sent[clock].max(initial=0), ended[clock].max(initial=0))
        ended = ended[np.isin(ended["task"], sent["task"])]
        self.ended[np.searchsorted(sent["task"], ended["task"])] = ended

    def _bytes_until(self, moments: NDArray[np.float64]) -> NDArray[np.float64]:
        """Both ways together."""
        times, sizes = (np.concatenate([self.sent[key], self.ended[key]]) for key in ("elapsed", "bytes"))
        before = np.searchsorted(moments, times, side="left")
        return np.bincount(before, sizes, len(moments) + 1)[:-1].cumsum(dtype=float)
