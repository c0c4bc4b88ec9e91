"""Cohorts that wait for a worker, soonest needed first."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from fedctl.tasks import Outcome, Task

MAX_ATTEMPTS = 3


@dataclass(slots=True)
class Queued:
    priority: float
    number: int
    cohort: list[Task]
    attempts: int = 0


class Backlog:
    """For executors. A cohort runs whole, since its shape decides its members' bits, unless it must be isolated."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Queued]] = []
        self._wanted: dict[int, Queued] = {}  # by task
        self._numbers = itertools.count()
        self.resident = False  # from the Setup
        self._homes: dict[int | None, Hashable] = {}
        self._reserved: defaultdict[Hashable, list[tuple[float, int, Queued]]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._heap) + sum(map(len, self._reserved.values()))

    def add(self, cohort: list[Task], priority: float) -> None:
        self._push(Queued(priority, next(self._numbers), cohort))

    def _push(self, queued: Queued) -> None:
        self._wanted.update((task.id, queued) for task in queued.cohort)
        heapq.heappush(self._heap, (queued.priority, queued.number, queued))

    def discard(self, task: int) -> None:
        queued = self._wanted.pop(task, None)
        if queued is not None and not any(member.id in self._wanted for member in queued.cohort):
            queued.cohort = []  # lets its models go, however long it takes to reach the top of the heap

    def take(self, most: int = 1, worker: Hashable = None) -> list[Queued]:
        """Up to ``most`` cohorts that are still wanted. One that has lost a worker before goes alone.

        With a ``resident`` trainer, a client stays with the ``worker`` that first took it. So offer work to each.
        """
        taken: list[Queued] = []
        while len(taken) < most and (heap := self._reserved.get(worker) or self._heap):
            if taken and (taken[0].attempts or heap[0][2].attempts):
                break
            entry = heapq.heappop(heap)
            if not (queued := entry[2]).cohort:
                continue
            client = queued.cohort[0].client
            if self.resident and client is not None and (home := self._homes.setdefault(client, worker)) != worker:
                heapq.heappush(self._reserved[home], entry)
            else:
                for task in queued.cohort:
                    self._wanted.pop(task.id, None)
                taken.append(queued)
        return taken

    def isolate(self, interrupted: list[Queued], error: str, worker: Hashable = None) -> list[Outcome]:
        """One of these tasks ruined its worker with ``error``. A lone task fails, and several run again one by one."""
        self._release_clients(worker)
        tasks = [(queued.priority, task) for queued in interrupted for task in queued.cohort]
        if len(tasks) == 1:
            return [Outcome(task.id, error=error) for _, task in tasks]
        for priority, task in tasks:
            self._push(Queued(priority, next(self._numbers), [task], attempts=1))
        return []

    def _release_clients(self, worker: Hashable) -> None:
        self._homes = {client: home for client, home in self._homes.items() if home != worker}
        for entry in self._reserved.pop(worker, ()):
            heapq.heappush(self._heap, entry)

    def retry(self, interrupted: list[Queued], worker: Hashable = None) -> list[Outcome]:
        """Queue a lost worker's cohorts again. Returns the outcomes of those that have lost too many."""
        self._release_clients(worker)
        hopeless = []
        for queued in interrupted:
            queued.attempts += 1
            if queued.attempts < MAX_ATTEMPTS:
                self._push(queued)
                continue
            error = f"its worker died {MAX_ATTEMPTS} times running it: a crash, an exit, or too little memory"
            hopeless += [Outcome(task.id, error=error, fault="fatal") for task in queued.cohort]
        return hopeless
