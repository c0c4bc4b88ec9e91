"""Decides when to checkpoint, and writes checkpoints and models off the job's thread."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import safetensors

from fedctl.capture import Capture
from fedctl.checkpoint_folder import CheckpointFolder
from fedctl.errors import JobError
from fedctl.events import EventLog
from fedctl.executor import Executor
from fedctl.hoststate import single_threaded
from fedctl.rundir import RunDirectory

# The most of a run's wall time that taking captures, and writing them, may cost.
_CAPTURE_SHARE = 0.01
_WRITE_SHARE = 0.03
# The job allocates around the models that a write holds on to, and the executor's pools would keep that memory.
_WORTH_RETURNING = 64 << 20


class _Written(NamedTuple):
    """``rounds`` is None when only models were written."""

    rounds: int | None
    start: float
    seconds: float


class Checkpointer:
    """Keeps a recent capture in memory, so that an interrupted job can store its last round at once."""

    def __init__(self, directory: RunDirectory, every_seconds: float, executor: Executor, events: EventLog) -> None:
        self._directory, self._every, self._executor, self._events = directory, every_seconds, executor, events
        self._folder = CheckpointFolder(directory.path)
        self.data_fingerprint: str | None = None  # kept only in checkpoints, which are their owner's alone
        self._writer: threading.Thread | None = None
        self._writing: Future[_Written] | None = None
        self._unwritten: Capture | None = None
        self._written_states: Mapping[int, bytes] | None = None
        self._pins_much = False
        self._next_capture, self._next_write = 0.0, time.monotonic() + every_seconds

    def between_rounds(self, capture: Callable[[], Capture], force: bool = False) -> None:
        now = time.monotonic()
        if self._writing and (self._writing.done() or not self._every):
            self._finish_writing()
            if self._every and self._pins_much:
                self._executor.cleanup_memory()
        is_due = now >= self._next_write and self._writing is None if self._every else True
        if is_due or force or now >= self._next_capture:
            start = time.thread_time()  # which other programs' load does not stretch
            self._unwritten = capture()
            self._next_capture = now + (time.thread_time() - start) / _CAPTURE_SHARE
        if is_due and self._unwritten:
            self._pins_much = self._unwritten.bytes_in_flight() > _WORTH_RETURNING
            self._start_writing(self._unwritten)
            self._next_write = now + self._every

    def _start_writing(self, capture: Capture) -> None:
        # Not a ThreadPoolExecutor, which takes no work once a host's main thread has returned.
        future: Future[_Written] = Future()

        def write() -> None:
            try:
                future.set_result(self._write(capture))
            except BaseException as error:
                future.set_exception(error)

        self._writer = threading.Thread(target=write, name="fedctl-checkpoint")
        self._writer.start()
        self._writing, self._unwritten = future, None

    def _finish_writing(self) -> None:
        if self._writer is not None and self._writer.is_alive():
            self._writer.join()
        writing, self._writing = self._writing, None
        if writing is not None:
            self._note_written(*writing.result())

    def _note_written(self, rounds: int | None, start: float, seconds: float) -> None:
        self._next_write = max(self._next_write, start + seconds / _WRITE_SHARE)
        if rounds is not None:
            self._events.emit("checkpoint_written", level="debug", rounds=rounds, seconds=round(seconds, 6))

    def close(self, final: Capture) -> None:
        """Store the last round's checkpoint, and the final models."""
        try:
            self._finish_writing()
        finally:
            last, self._unwritten = self._unwritten or final, None
            last.models, last.best = final.models, final.best
            self._note_written(*self._write(last))

    def _write(self, capture: Capture) -> _Written:
        start, rounds = time.monotonic(), capture.job["history_lines"] if capture.job else None
        try:
            with single_threaded():
                self._directory.write_models(capture.models, capture.best)
                if rounds is not None:
                    self._write_checkpoint(capture, rounds)
        except (OSError, safetensors.SafetensorError) as error:
            raise JobError(f"cannot write to {self._directory.path}: {error}") from None
        return _Written(rounds, start, time.monotonic() - start)

    def _write_checkpoint(self, capture: Capture, rounds: int) -> None:
        self._directory.sync_history()
        value = {**capture.to_value(), "data_fingerprint": self.data_fingerprint}
        self._folder.write(rounds, value, capture.states, capture.tasks_ended())
        if self._written_states is not None:
            self._executor.checkpointed(self._written_states)
        self._written_states = capture.states if self._executor.wall_clock else None
