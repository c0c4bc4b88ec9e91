"""A job's events for any number of readers. They read ``events.jsonl``, so the job never waits for one."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from fedctl.errors import check_non_negative_int
from fedctl.events import Event
from fedctl.hookspecs import hookimpl
from fedctl.jobrun import JobRun

_BATCH_BYTES = 1 << 16
_GATHER_SECONDS = 0.02  # a reader that woke for each event would keep taking the GIL from the job


def new_signal() -> Future[None]:
    """Threads and event loops can wait for it together, and none of them can cancel it for the others."""
    signal: Future[None] = Future()
    signal.set_running_or_notify_cancel()
    return signal


class Feed:
    """A plugin that tells readers of news. ``run`` is the job's, for as long as more can come."""

    def __init__(self) -> None:
        self.run: JobRun | None = None
        self._news: Future[None] | None = None
        self._lock = threading.Lock()

    @hookimpl
    def on_event(self) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news is not None:
            news.set_result(None)

    def close(self) -> None:
        self.run = None
        self.on_event()

    def catch_up(self) -> Future[None] | None:
        """Put all events so far in the file. Returns the signal of the next, or None if there will be no more."""
        with self._lock:
            if (run := self.run) is None:
                return None
            news = self._news = self._news or new_signal()
        if run.events is not None:
            with contextlib.suppress(ValueError, OSError):  # the job is ending, or is about to fail on a full disk
                run.events.flush()
        return news


class EventStream:
    """For ``for`` and ``async for``. It ends with the job, and holds no file open between events.

    ``offset`` is the number of the next event, from which a later stream can carry on.
    """

    def __init__(self, path: Path, job: str, feed: Feed, offset: int) -> None:
        check_non_negative_int("offset", offset)
        self.offset = offset
        self._path, self._job, self._feed = path, job, feed
        self._lines: deque[bytes] = deque()
        self._position, self._to_skip, self._next_read = 0, offset, 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._lines:
            time.sleep(self._pause())
            news = self._feed.catch_up()
            if not self._read_batch():
                if news is None:
                    raise StopIteration
                news.result()
        return self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._lines:
            await asyncio.sleep(self._pause())  # even if 0, so that a long backlog does not hold up the loop
            news = self._feed.catch_up()
            if not self._read_batch():
                if news is None:
                    raise StopAsyncIteration
                await asyncio.wrap_future(news)
        return self._take()

    def _pause(self) -> float:
        return 0 if self._feed.run is None else max(self._next_read - time.monotonic(), 0)

    def _take(self) -> Event:
        self.offset += 1
        return Event.from_line(self._lines.popleft(), self._job)

    def _read_batch(self) -> bool:
        try:
            with self._path.open("rb") as file:
                file.seek(self._position)
                lines = file.readlines(_BATCH_BYTES)
        except FileNotFoundError:  # the job has not started
            return False
        # The writer may finish a torn line while it is being read, so nothing from there on counts.
        del lines[next((i for i, line in enumerate(lines) if not line.endswith(b"\n")), len(lines)) :]
        self._position += (size := sum(map(len, lines)))
        if 0 < size < _BATCH_BYTES:
            self._next_read = time.monotonic() + _GATHER_SECONDS
        self._lines.extend(lines[self._to_skip :])
        self._to_skip = max(self._to_skip - len(lines), 0)
        return bool(lines)
