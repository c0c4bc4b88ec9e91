"""A host's handle on one job."""

import asyncio
import contextvars
import copy
import threading
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Literal

from fedctl.embedding.records import is_held, read_record, stored_result
from fedctl.embedding.stream import EventStream, Feed, new_signal
from fedctl.errors import JobCancelledError, JobError, SpecError
from fedctl.failures import CRASHED, release_frames
from fedctl.jobrun import JobRun
from fedctl.memory import trim_heap
from fedctl.results import Result

Status = Literal["queued", "running", "completed", "failed", "cancelled", "interrupted"]
_GRACE_SECONDS = 2.0  # for a cancelled job to notice by itself
_current: contextvars.ContextVar["Job | None"] = contextvars.ContextVar("fedctl_job", default=None)


def current_job() -> "Job | None":
    """Inside a hook or a workflow: the engine's job that is calling it."""
    return _current.get()


class Job:
    """Safe to use from any thread or event loop. ``id`` is the name of ``path``, the run directory.

    This class describes a run by its files. An engine's own jobs are of its subclass.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self._feed = Feed()

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.status}>"

    @property
    def name(self) -> str:
        """The spec's ``name``."""
        return str(read_record(self.path / "job.json").get("name", self.id))

    @property
    def status(self) -> Status:
        """It is "interrupted" if the process that ran it died."""
        if is_held(self.path):
            return "running"
        status: Status = read_record(self.path / "summary.json").get("status", "interrupted")
        return status

    def events(self, offset: int = 0) -> EventStream:
        """The events after the first ``offset``, until the job ends. A resumed job's begin with its earlier ones."""
        return EventStream(self.path / "events.jsonl", self.id, self._feed, offset)

    def cancel(self) -> None:
        """Ask the job to stop, without waiting for it. Does nothing to one that has ended."""
        if is_held(self.path):
            raise JobError(f"{self.id} is running elsewhere, and only the engine that runs it can cancel it")

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end.

        Raises:
            JobCancelledError: The job was cancelled.
            JobError: It failed.
            SpecError: A worker found a fault in the spec, such as a model over the limit.
            TimeoutError: It is still going, and carries on.
        """
        if (status := self.status) == "completed":
            return stored_result(self.path)
        reasons = {
            "cancelled": "the job was cancelled",
            "interrupted": "the job was interrupted by the end of its process",
            "running": "the job is running elsewhere, so this handle cannot wait for it",
        }
        reason = reasons.get(status) or read_record(self.path / "summary.json").get("error")
        error = JobCancelledError(reason) if status == "cancelled" else JobError(reason)
        error.path = self.path
        raise error

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the waiting task leaves the job running."""
        return self._wait().__await__()

    async def _wait(self) -> Result:
        return await asyncio.to_thread(self.result)


class LiveJob(Job):
    """A job of this process. ``withdraw`` takes it off the queue if it is there, and ``release`` frees its place."""

    def __init__(
        self,
        run: JobRun,
        feed: Feed,
        objects: dict[str, tuple[str, Any]],
        withdraw: Callable[["LiveJob"], bool],
        release: Callable[["LiveJob"], None],
    ) -> None:
        super().__init__(run.directory.path)
        self.objects, self._feed, self._withdraw, self._release = objects, feed, withdraw, release
        feed.run, run.label = run, self.id
        self._status: Status = "queued"
        self.stopping = False
        self._outcome: Result | JobError | SpecError | None = None
        self._context = contextvars.copy_context()  # so that what the host bound to its request reaches the job's logs
        self._ended = new_signal()
        self._thread: threading.Thread | None = None
        self._timers: list[threading.Timer] | None = []  # None once the run is over
        self._lock = threading.Lock()

    @property
    def run(self) -> JobRun | None:
        return self._feed.run

    @property
    def status(self) -> Status:
        return self._status

    def start(self, max_seconds: float | None) -> None:
        self._status = "running"
        self._thread = threading.Thread(
            target=self._context.run, args=(self._execute, max_seconds), name=f"fedctl-{self.id}", daemon=True
        )
        self._thread.start()

    def cancel(self) -> None:
        self._stop(None)
        if self._withdraw(self):
            self._context.run(self._execute, None)  # it only records its cancellation

    def _stop(self, fault: str | None) -> None:
        if (run := self.run) is not None:
            self.stopping = True
            run.cancel(fault)
            self._after(_GRACE_SECONDS, run.interrupt)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        with self._lock:
            if self._timers is not None and all(timer.function != action for timer in self._timers):
                timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
                timer.daemon = True
                timer.start()
                self._timers.append(timer)

    def _execute(self, max_seconds: float | None) -> None:
        token = _current.set(self)
        self._outcome = outcome = self._outcome_of_run(max_seconds)
        _current.reset(token)
        trim_heap()
        with self._lock:
            timers, self._timers = self._timers or [], None
        for timer in timers:
            timer.cancel()
            timer.join()
        if isinstance(outcome, Result):
            self._status = "completed"
        else:
            self._status = "cancelled" if isinstance(outcome, JobCancelledError) else "failed"
        try:
            self._release(self)
        finally:
            self._feed.close()
            self._ended.set_result(None)

    def _outcome_of_run(self, max_seconds: float | None) -> Result | JobError | SpecError:
        assert self.run is not None
        try:
            if max_seconds is not None:
                fault = f"the job ran past this host's limit of {max_seconds:g} seconds"
                self._after(max_seconds, lambda: self._stop(fault))
            return self.run.execute()
        except (JobError, SpecError) as error:
            release_frames(error)
            return copy.copy(error)  # without its traceback
        except BaseException:
            failure = JobError(f"{CRASHED}\n{traceback.format_exc().rstrip()}")
            failure.path = self.path
            return failure
        finally:
            if self.run.spare is not None:  # a job that ended early never took it
                self.run.spare.close()

    def wait(self, timeout: float | None) -> None:
        try:
            self._ended.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"{self.id} is still {self.status}") from None
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()

    def result(self, timeout: float | None = None) -> Result:
        self.wait(timeout)
        if isinstance(self._outcome, Result):
            return self._outcome
        assert self._outcome is not None
        raise copy.copy(self._outcome)

    async def _wait(self) -> Result:
        await asyncio.wrap_future(self._ended)
        return self.result()
