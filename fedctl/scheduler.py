"""The one owner of tasks, client state and the clock.

On the virtual clock a task's end is known when it is sent, so workers compute ahead in any order while results are
handed over in the order of the clock. On the wall clock a task ends when its outcome arrives.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedctl.cohorts import CohortRule
from fedctl.conditions import Conditions, IdleClients
from fedctl.executor import Executor
from fedctl.model import FLModel
from fedctl.population import Roster
from fedctl.tasks import FINISH, Outcome, Task
from fedctl.workload import derive_seed

_LOOK_SECONDS = 0.0003  # between visits to the executor while there are results to hand over
TIMED_OUT = "lost: no reply before the timeout"

# A site that is yet to score a model is a straggler after this long, and this many times the time of the last that did.
STRAGGLER_SECONDS = 20.0
_STRAGGLER_FACTOR = 10
# What is kept of each member of a cohort: id, task name, client, seed, meta and round.
Member = tuple[int, str, int, int, dict[str, Any], int | None]


class Patience(NamedTuple):
    """How long a workflow waits for its clients, going by its last send. The engine waits alike for scores."""

    timeout: float = 0
    waits_for_all: bool = True


@dataclass(slots=True, eq=False)
class InFlight:
    """An outstanding task. Workflows read ``client``, ``task_name``, ``round`` and ``sent``."""

    id: int
    task_name: str
    client: str
    index: int
    round: int
    sent: float
    due: float
    delay: float
    seed: int
    batch: int
    lost: str | None
    model: FLModel = field(repr=False)
    cohort: list[Member] | None = field(default=None, repr=False)
    outcome: Outcome | None = field(default=None, repr=False)


def _member(task: InFlight) -> Member:
    return task.id, task.task_name, task.index, task.seed, task.model.meta, task.model.current_round


class Scheduler:
    def __init__(
        self,
        executor: Executor,
        conditions: Conditions,
        roster: Roster,
        rule: CohortRule,
        seed: int,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.executor, self.conditions, self.roster, self.rule = executor, conditions, roster, rule
        self._seed, self._check_cancelled = seed, check_cancelled
        self.tasks: dict[int, InFlight] = {}
        self.states: dict[int, bytes] = {}
        self.task_counts: dict[int, int] = {}
        self.next_id = 0
        # A resident trainer remembers every turn. So that timing cannot decide what it remembers, a simulated client
        # takes its turns in order, and takes even those that the workflow has stopped waiting for.
        self.resident = False
        self._open = np.zeros(len(roster), dtype=np.int32)  # tasks in flight, by client
        self._by_client: dict[int, list[InFlight]] = {}
        self._ends: list[tuple[float, int]] = []  # heaps of (due, id); entries of ended tasks are skipped
        self._unstarted: list[tuple[float, int]] = []
        self._waiting = self._ahead = 0
        self._next_look = 0.0
        self._own_ids = itertools.count(-1, -1)
        self._own_outcomes: dict[int, Outcome | None] = {}
        self.set_clock(0.0)

    def set_clock(self, now: float) -> None:
        self._now, self._origin = now, time.monotonic() - now

    @property
    def now(self) -> float:
        return time.monotonic() - self._origin if self.executor.wall_clock else self._now

    def idle(self, among: Sequence[int] | None, resting: Collection[int] = ()) -> IdleClients:
        away = self.executor.unreachable()
        excluded = {*away, *resting} if away and resting else away or resting
        return IdleClients(self._open, excluded, among, self.conditions.offline, self.now)

    def await_client(self, among: Sequence[int] | None) -> bool:
        """With nothing in flight and nobody to ask, let time pass. False if nobody will ever come."""
        self._check_cancelled()
        candidates = self.idle(among).candidates()
        if not len(candidates):
            if self.executor.unreachable() and among != []:
                self._collect(None)
                return True
            return False
        if (offline := self.conditions.offline) is None:
            return False
        back = float(offline.online(candidates, now := self.now)[0].min())
        return now < back < math.inf and self.next_end(back) is None

    def send(self, name: str, index: int, model: FLModel, round_: int, timeout: float, batch: int) -> InFlight:
        now, count = self.now, self.task_counts.get(index, 0)
        delay, lost = self.conditions.fate(name, index, model, now)
        if self.executor.wall_clock:
            due = now + delay if lost else math.inf
        else:
            due = max([now + delay, *(task.due for task in self._by_client.get(index, ()))])
        if timeout and due > now + timeout:
            due, lost = now + timeout, TIMED_OUT if lost or not self.executor.wall_clock else None
        seed, client = derive_seed(self._seed, index, count), self.roster.names[index]
        task = InFlight(self.next_id, name, client, index, round_, now, due, delay, seed, batch, lost, model)
        self.next_id, self.task_counts[index] = self.next_id + 1, count + 1
        self.admit(task)
        return task

    def admit(self, task: InFlight) -> None:
        self.tasks[task.id] = task
        self._open[task.index] += 1
        if task.due < math.inf:
            heapq.heappush(self._ends, (task.due, task.id))
        if task.lost is None:
            queue = self._by_client.setdefault(task.index, [])
            queue.append(task)
            if task.cohort is not None:
                self._ahead += 1
            elif len(queue) == 1:  # a client's second task needs the state that its first leaves
                self._make_startable(task)

    def _make_startable(self, task: InFlight) -> None:
        heapq.heappush(self._unstarted, (task.due, task.id))
        self._waiting += 1

    def remove(self, task: InFlight) -> None:
        """End a task. Unless it was delivered, it leaves no trace in its client's state."""
        if task.lost is None:
            queue = self._by_client[task.index]
            was_first = queue[0] is task
            if self.resident and was_first and task.cohort is None:
                self.submit([_member(task)])
            queue.remove(task)
            if task.cohort is not None:
                self._ahead -= 1
                if task.outcome is None and not self.resident:
                    self.executor.discard(task.id)
            elif was_first:
                self._waiting -= 1
            if not queue:
                del self._by_client[task.index]
            elif was_first:
                self._make_startable(queue[0])
        del self.tasks[task.id]
        self._open[task.index] -= 1

    def _head(self) -> InFlight | None:
        while self._ends and self._ends[0][1] not in self.tasks:
            heapq.heappop(self._ends)
        return self.tasks[self._ends[0][1]] if self._ends else None

    def next_end(self, deadline: float = math.inf, more_coming: bool = True) -> InFlight | None:
        """The next task to end, with its outcome, or None at the deadline. Without one, a task must be in flight."""
        task = self._next_in_real_time(deadline) if self.executor.wall_clock else self._next(deadline, more_coming)
        if task is not None:
            self.remove(task)
            task.outcome = task.outcome or Outcome(task.id, error=task.lost or TIMED_OUT, fault="lost")
        return task

    def commit_state(self, task: InFlight, outcome: Outcome) -> None:
        """Keep what a task did to its client's state. Call it for a good result, before the next task is started."""
        if outcome.state is not None:
            self.states[task.index] = outcome.state

    def _next(self, deadline: float, more_coming: bool) -> InFlight | None:
        self._check_cancelled()
        head = self._head()
        if head is None or head.due > deadline:
            self._now = max(self._now, deadline)
            return None
        if head.lost is None:
            self._start_waves(head, more_coming)
            if head.outcome is not None and self._ahead > 1 and time.monotonic() > self._next_look:
                self._collect(0)  # keeps the workers fed
            while head.outcome is None:
                self._collect(None)
        self._now = max(self._now, head.due)
        return head

    def _start_waves(self, head: InFlight, more_coming: bool) -> None:
        while waves := self.rule.waves(self._waiting, self._ahead, head.cohort is None, more_coming):
            for count, lanes in waves:
                self._start(count, lanes)

    def start_for_waiter(self) -> None:
        """Set the workers going on tasks that the workflow is about to wait for."""
        if not self.executor.wall_clock and (head := self._head()) and head.lost is None:
            self._start_waves(head, more_coming=False)
            self._collect(0)

    def _next_in_real_time(self, deadline: float) -> InFlight | None:
        while True:
            self.start_at_once()
            head, now = self._head(), self.now
            if head is not None and (head.outcome or head.due <= min(now, deadline)):
                if head.outcome is None and head.lost is None:
                    self._collect(0)  # its result may have come while the workflow was busy
                return head
            until = min(deadline, head.due if head else math.inf)
            self._collect(None if until == math.inf else max(until - now, 0))
            if now >= deadline:
                return head if (head := self._head()) and head.outcome else None

    def start_at_once(self) -> None:
        """Real sites get their tasks without waiting for the workflow to ask for a result."""
        if self.executor.wall_clock and self._waiting:
            self._start(self._waiting, self.rule.lanes)

    def _start(self, count: int, lanes: int) -> None:
        wave: list[InFlight] = []
        while len(wave) < count:
            if task := self.tasks.get(heapq.heappop(self._unstarted)[1]):
                wave.append(task)
        self._waiting, self._ahead = self._waiting - count, self._ahead + count
        sizes = self.roster.num_samples
        for cohort in self.rule.cut(wave, lanes, lambda task: 0 if sizes is None else int(sizes[task.index])):
            members = [_member(task) for task in cohort]
            for task in cohort:
                task.cohort = members
            self.submit(members)

    def submit(self, members: list[Member]) -> None:
        """Hand a cohort to the executor. After a resume, stand-ins keep the places of members that have ended."""
        live = [self.tasks[member[0]] for member in members if member[0] in self.tasks]
        cohort = []
        for task_id, name, index, seed, meta, round_ in members:
            if task := self.tasks.get(task_id):
                cohort.append(Task(task_id, name, index, task.model, seed, self.states.get(index), task.delay))
            else:
                stand_in = live[0].model.snapshot()
                stand_in.meta, stand_in.current_round = meta, round_
                cohort.append(Task(next(self._own_ids), name, index, stand_in, seed, self.states.get(index)))
        self._next_look = 0.0
        self.executor.submit(cohort, 0 if self.resident else min(task.due for task in live))

    def _collect(self, timeout: float | None) -> None:
        self._check_cancelled()
        outcomes = self.executor.wait(timeout)
        self._next_look = time.monotonic() + _LOOK_SECONDS
        for outcome in outcomes:
            task = self.tasks.get(outcome.task)
            if task is not None and task.outcome is None:
                task.outcome = outcome
                if self.executor.wall_clock:
                    heapq.heappush(self._ends, (self.now, task.id))
            elif outcome.task in self._own_outcomes:
                self._own_outcomes[outcome.task] = outcome

    def run_own(
        self,
        name: str,
        requests: Sequence[tuple[int | None, FLModel]],
        purpose: object,
        patience: Patience = Patience(),  # noqa: B008
    ) -> list[Outcome]:
        """Run the engine's own tasks, which take no time on the virtual clock and change no client's state."""
        self._own_outcomes = {}
        for index, model in requests:
            state = None if index is None else self.states.get(index)
            task = Task(next(self._own_ids), name, index, model, derive_seed(self._seed, name, index, purpose), state)
            self._own_outcomes[task.id] = None
            self.executor.submit([task], math.inf if name == FINISH else -math.inf)
        if self.executor.wall_clock and all(index is not None for index, _ in requests):
            self._await_sites(patience)
        outcomes = []
        for task_id in self._own_outcomes:
            while (outcome := self._own_outcomes[task_id]) is None:
                self._collect(None)
            outcomes.append(outcome)
        self._own_outcomes = {}
        return outcomes

    def _await_sites(self, patience: Patience) -> None:
        """Wait for the engine's own tasks at real sites, and give up on those that take too long."""
        start, limit = self.now, patience.timeout or math.inf
        leaves_stragglers = not patience.timeout and (self.tasks or not patience.waits_for_all)
        waiting = set(self._own_outcomes)
        while waiting and (left := start + limit - self.now) > 0:
            self._collect(None if left == math.inf else left)
            ended = {task: outcome for task in waiting if (outcome := self._own_outcomes[task])}
            waiting -= ended.keys()
            if leaves_stragglers and any(outcome.result for outcome in ended.values()):
                limit = max(STRAGGLER_SECONDS, _STRAGGLER_FACTOR * (self.now - start))
        for task in waiting:
            self.executor.discard(task)
            self._own_outcomes[task] = Outcome(task, error=f"lost: no reply within {limit:.3g} s", fault="lost")
