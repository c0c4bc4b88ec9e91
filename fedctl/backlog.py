"""Cohorts that wait for a worker, soonest needed first."""

import heapq
import itertools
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
    """For executors. A cohort always runs whole, since its shape decides its members' bits."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Queued]] = []
        self._wanted: set[int] = set()
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, cohort: list[Task], priority: float) -> None:
        self._push(Queued(priority, next(self._numbers), cohort))

    def _push(self, queued: Queued) -> None:
        self._wanted.update(task.id for task in queued.cohort)
        heapq.heappush(self._heap, (queued.priority, queued.number, queued))

    def discard(self, task: int) -> None:
        self._wanted.discard(task)

    def take(self, most: int = 1) -> list[Queued]:
        """Up to ``most`` cohorts that are still wanted. One that has lost a worker before goes alone."""
        taken: list[Queued] = []
        while self._heap and len(taken) < most and not (taken and (taken[0].attempts or self._heap[0][2].attempts)):
            queued = heapq.heappop(self._heap)[2]
            ids = [task.id for task in queued.cohort]
            if not self._wanted.isdisjoint(ids):
                self._wanted.difference_update(ids)
                taken.append(queued)
        return taken

    def retry(self, interrupted: list[Queued]) -> list[Outcome]:
        """Queue a lost worker's cohorts again. Returns the outcomes of those that have lost too many."""
        hopeless = []
        for queued in interrupted:
            queued.attempts += 1
            if queued.attempts < MAX_ATTEMPTS:
                self._push(queued)
                continue
            error = f"its worker died {MAX_ATTEMPTS} times running it: a crash, an exit, or too little memory"
            hopeless += [Outcome(task.id, error=error, fault="fatal") for task in queued.cohort]
        return hopeless
