"""What a workflow's sends and receives mean: quorums, callbacks, the error policy, and their events."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedctl.errors import JobError
from fedctl.events import EventLog
from fedctl.hooks import Hooks
from fedctl.metrics import MetricsMean
from fedctl.model import FLModel
from fedctl.scheduler import InFlight, Scheduler
from fedctl.tasks import Outcome
from fedctl.updates import size_of

Callback = Callable[[FLModel], Any]
_MAX_FAILURES_IN_A_ROW = 1000
_FINAL_ERRORS = 8  # a job that ends on this many errors in a row, over several rounds, has stopped working


@dataclass(slots=True)
class Batch:
    """The tasks of one send. ``needed`` counts down the good results until the rest are let go."""

    needed: int
    callback: Callback | None
    open: dict[int, None] = field(default_factory=dict)


@dataclass
class Tally:
    """What has come of the job's tasks."""

    results: int = 0
    failed: int = 0
    lost: int = 0
    empty: int = 0
    in_a_row: int = 0
    last_problem: str = ""
    errors_in_a_row: int = 0
    errors_since: int = 0  # the round of the first of those
    resting: dict[int, None] = field(default_factory=dict)  # clients that failed or had no data since the last result


class Outstanding(Sequence[InFlight]):
    """Not a list, because asynchronous workflows take its length at every upload."""

    def __init__(self, unread: deque[tuple[InFlight, FLModel]], running: dict[int, InFlight]) -> None:
        self._unread, self._running = unread, running

    def __len__(self) -> int:
        return len(self._unread) + len(self._running)

    def __iter__(self) -> Iterator[InFlight]:
        return iter([*(task for task, _ in self._unread), *self._running.values()])  # safe from sends and receives

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class Exchange:
    def __init__(
        self,
        scheduler: Scheduler,
        hooks: Hooks,
        events: EventLog,
        skip_errors: bool,
        round_now: Callable[[], int],
        check_task: Callable[[str, FLModel], None],
        check_reply: Callable[[str, FLModel], None],
    ) -> None:
        self._check_task = check_task
        self._check_reply = check_reply
        self.scheduler, self._hooks, self._events = scheduler, hooks, events
        self._skip_errors, self._round_now = skip_errors, round_now
        self.batches: dict[int, Batch] = {}
        self.unread: deque[tuple[InFlight, FLModel]] = deque()  # ended while the workflow waited for others
        self.outstanding = Outstanding(self.unread, scheduler.tasks)
        self.tally = Tally()
        self.train_metrics = MetricsMean()

    def send(
        self,
        name: str,
        model: FLModel,
        targets: Sequence[int],
        min_responses: int | None,
        timeout: float,
        callback: Callback | None,
        prepare: Callable[[FLModel], FLModel],
        will_wait: bool,
    ) -> Batch:
        """``model`` is already the engine's own; ``prepare`` makes it so again after a hook has changed it."""
        batch, batch_id = Batch(min_responses or len(targets), callback), self.scheduler.next_id
        round_, nbytes = self._round_now(), size_of(model)
        sizes: list[tuple[InFlight, int]] = []
        for index in targets:
            sent = model
            if self._hooks.has_before_send:
                sent = model.snapshot()
                self._hooks.call("before_send", task_name=name, client=self.scheduler.roster.names[index], model=sent)
                nbytes = size_of(sent := prepare(sent))
            if self._hooks.has_before_send or not sizes:  # without that hook, all get the same model
                self._check_task(name, sent)
            task = self.scheduler.send(name, index, sent, round_, timeout, batch_id)
            batch.open[task.id] = None
            sizes.append((task, nbytes))
        if targets:
            self.batches[batch_id] = batch
        try:
            self.scheduler.start_at_once()
            if will_wait and len(targets) > 1:  # so that the workers are busy while the events are written
                self.scheduler.start_for_waiter()
        finally:
            for task, size in sizes:
                self._events.emit("task_sent", level="debug", task=task.id, name=name, client=task.client, bytes=size)
        return batch

    def wait_for(self, batch: Batch) -> None:
        while batch.open:
            self._advance(more_coming=False)

    def drain_callbacks(self) -> None:
        while self.has_callbacks():
            self._advance(more_coming=False)

    def has_callbacks(self) -> bool:
        return any(batch.callback for batch in self.batches.values())

    def _advance(self, more_coming: bool) -> None:
        task = self.scheduler.next_end(more_coming=more_coming)
        assert task is not None
        has_callback = self.batches[task.batch].callback is not None
        result = self._deliver(task)
        if not has_callback:
            self.unread.append((task, result))

    def receive(self, deadline: float) -> FLModel | None:
        if self.unread:
            task, result = self.unread.popleft()
            result.staleness = self._round_now() - task.round
            return result
        if deadline == math.inf and not self.scheduler.tasks:
            raise JobError("receive() would wait for ever: no task is in flight. Send one first, or give a timeout")
        ended = self.scheduler.next_end(deadline)
        return None if ended is None else self._deliver(ended)

    def _deliver(self, task: InFlight) -> FLModel:
        outcome, batch, sent = task.outcome, self.batches[task.batch], task.model
        assert outcome is not None
        task.outcome = None  # so that the result's memory is the workflow's alone
        result = outcome.result or FLModel()
        result.client, result.staleness, result.error = task.client, self._round_now() - task.round, outcome.error
        result.start_round, result.total_rounds = sent.start_round, sent.total_rounds
        result.current_round, result._base = sent.current_round, sent.params
        result.meta["client_name"] = task.client
        self.log_notes(outcome, task.client)
        del batch.open[task.id]
        if outcome.error is None:
            try:
                self._check_reply(task.task_name, result)
            except ValueError as error:
                outcome.error = result.error = str(error) or repr(error)
            else:
                self.scheduler.commit_state(task, outcome)
        if self._hooks.has_after_receive:
            self._hooks.call("after_receive", task_name=task.task_name, result=result)
        if outcome.error is None and result.error is None:
            self._count_result(task, result, outcome.nbytes)
        else:
            is_vetoed, outcome.error = outcome.error is None, outcome.error or result.error
            result.params, result.error = None, outcome.error
            self._count_failure(task, outcome, may_skip=self._skip_errors or is_vetoed)
        batch.needed -= result.error is None
        if batch.needed == 0:
            self.let_go(batch, "the quorum was met without it")
        if not batch.open:
            del self.batches[task.batch]
        if batch.callback is not None and result.error is None:
            batch.callback(result)
        return result

    def let_go(self, batch: Batch, reason: str) -> None:
        for task in map(self.scheduler.tasks.__getitem__, batch.open):
            self.scheduler.remove(task)
            self._events.emit("task_abandoned", level="debug", task=task.id, client=task.client, reason=reason)
        batch.open.clear()

    def log_notes(self, outcome: Outcome, client: str | None) -> None:
        for level, message in outcome.notes:
            self._events.emit("log", level=level, message=message, client=client)

    def _count_result(self, task: InFlight, result: FLModel, nbytes: int) -> None:
        if task.task_name == "train":
            self.train_metrics.add_result(result)
        if result.num_samples or task.task_name != "train":
            self.tally.results += 1
            self.tally.in_a_row = self.tally.errors_in_a_row = 0
            self.tally.resting = {}
        else:
            self.tally.empty += 1
            self._note_no_progress(task, f"{task.client} had no data")
        self._events.emit(
            "result_received",
            level="debug",
            task=task.id,
            client=task.client,
            staleness=result.staleness,
            num_samples=result.num_samples,
            bytes=nbytes,
        )

    def _count_failure(self, task: InFlight, outcome: Outcome, may_skip: bool) -> None:
        lost = outcome.fault == "lost"
        message = f"{task.client} failed in round {task.round} on the task {task.task_name!r}:\n{outcome.error}"
        fails_job = outcome.fault == "fatal" or not (lost or may_skip)
        self._events.emit(
            "task_lost" if lost else "task_failed",
            level="debug" if lost or fails_job else "warning",
            task=task.id,
            client=task.client,
            error=outcome.error,
        )
        if fails_job:
            raise JobError(message)
        self.tally.lost += lost
        if not lost:
            self.tally.errors_since = self.tally.errors_since if self.tally.errors_in_a_row else self._round_now()
            self.tally.failed += 1
            self.tally.errors_in_a_row += 1
        self._note_no_progress(task, message, lost)

    def _note_no_progress(self, task: InFlight, problem: str, lost: bool = False) -> None:
        tally = self.tally
        tally.last_problem = problem
        # A large send's useless tasks can all end before its first result: one event, and not a run of failures.
        tally.in_a_row += task.index in tally.resting or not self.batches[task.batch].open
        if not lost:
            tally.resting[task.index] = None
        if tally.in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise JobError(f"the last {_MAX_FAILURES_IN_A_ROW} tasks gave no usable result. The last: {problem}")

    def check_something_came(self) -> None:
        if self.scheduler.tasks and self.tally == Tally():
            message = "the workflow sent tasks and never waited for one: use receive() or a callback"
            self._events.emit("log", level="warning", message=message)
        if (self.tally.in_a_row or self.tally.resting) and not self.tally.results:
            raise JobError(f"no task gave a usable result. The last: {self.tally.last_problem}")
        since, errors = self.tally.errors_since, self.tally.errors_in_a_row
        if errors >= _FINAL_ERRORS and self._round_now() > since:
            raise JobError(
                f"no task has given a usable result since round {since}. The last: {self.tally.last_problem}"
            )
