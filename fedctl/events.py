"""A job's events: written to ``events.jsonl``, passed to ``on_event`` hooks, and logged through structlog."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedctl.hooks import listeners_among
from fedctl.hoststate import borrowed_generators

with borrowed_generators():  # it imports rich, which draws from `random`
    import structlog

_FLUSH_SECONDS = 0.25
_MAX_WARNINGS = 10
# These tell who took part, or what their data is like.
_REVEALING = frozenset(
    {"task_sent", "result_received", "task_lost", "task_abandoned", "upload_refused", "data_partitioned"}
)


@dataclass(frozen=True, slots=True)
class Event:
    """``time`` is on the job clock, and ``elapsed`` in wall seconds. ``data`` depends on ``type``."""

    type: str
    job: str
    level: str
    round: int | None
    time: float
    elapsed: float
    data: dict[str, Any]

    @classmethod
    def from_line(cls, line: str | bytes, job: str) -> "Event":
        data = json.loads(line)
        common = {key: data.pop(key) for key in ("level", "round", "time", "elapsed")}
        return cls(type=data.pop("event"), job=job, data=data, **common)


def finite(value: Any) -> Any:
    """A value fit for strict JSON, which has no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return finite(value.tolist()) if hasattr(value, "tolist") else value


class EventLog:
    def __init__(self, path: Path, job: str, plugins: Iterable[object], confidential: bool = False) -> None:
        self._file = path.open("ab")  # binary, which readers on other threads can safely flush
        self._job, self._confidential = job, confidential
        self._listeners = listeners_among(plugins)
        # Unconfigured, structlog would print every task to the host's standard output.
        self._host = structlog.get_logger("fedctl").bind(job=job) if structlog.is_configured() else None
        encoder = json.JSONEncoder(separators=(",", ":"), default=str)
        self._render = structlog.processors.JSONRenderer(lambda record, **_: encoder.encode(record))
        self._warned: set[str] = set()
        self.clock: Callable[[], tuple[int | None, float]] = lambda: (None, 0.0)
        self.started = self._flushed = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def emit(self, event: str, level: str = "info", **data: Any) -> None:
        if self._confidential and (event in _REVEALING or (event == "log" and data.get("client"))):
            return
        (round_, now), wall = self.clock(), time.monotonic()
        round_, elapsed = data.pop("round", round_), int((wall - self.started) * 1e6) / 1e6
        record = {"event": event, "level": level, "round": round_, "time": now, "elapsed": elapsed, **data}
        self._file.write(f"{self._render(None, level, record)!s}\n".encode())
        if level != "debug" or wall - self._flushed > _FLUSH_SECONDS:
            self.flush()
        if self._host is not None:
            getattr(self._host, level, self._host.info)(event, round=round_, time=now, **data)
        if self._listeners:
            self._tell(Event(event, self._job, level, round_, now, elapsed, data))
        elif self._host is None and level == "warning":
            self._warn_unheard(data.get("message") or f"{data.get('client')}: {data.get('error')}")

    def _warn_unheard(self, message: str) -> None:
        """Python's logging shows it on standard error, unless the host has told it otherwise."""
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            logging.getLogger("fedctl").warning("%s", message)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            try:
                listener.function(*[event for _ in listener.argnames])
            except Exception as error:
                self._listeners = [other for other in self._listeners if other is not listener]
                name = getattr(listener.plugin, "__name__", type(listener.plugin).__name__)
                message = f"{name}.on_event failed, and gets no more events: {type(error).__name__}: {error}"
                self.emit("log", level="warning", message=message)

    def flush(self) -> None:
        self._file.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has already failed the job
            self._file.close()
