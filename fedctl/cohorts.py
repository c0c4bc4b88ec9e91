"""Decides which tasks run together, and how far workers compute ahead of the clock.

A client's bits can depend on the shape of its cohort. So with cohorts above one, every choice here follows from the
job and the machine's cores, never from the number of workers or from timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_AHEAD_BYTES = 64 << 20
_AHEAD_TASKS = 1024


class Wave(NamedTuple):
    """How many of the earliest-due waiting tasks to start, and over how many lanes."""

    tasks: int
    lanes: int


@dataclass(frozen=True)
class CohortRule:
    size: int
    lanes: int
    model_bytes: int

    def waves(self, waiting: int, ahead: int, needed_now: bool, more_coming: bool) -> list[Wave]:
        """What to start, if anything, given how many tasks are started and not yet delivered."""
        full = self.size * self.lanes
        count = min(waiting, full)
        if waiting and not more_coming:  # even waves, so that the last is not a few lone tasks
            count = min(waiting, -(-waiting // (-(-waiting // full) * self.lanes)) * self.lanes)
        if needed_now:
            return self._unblock(waiting, ahead) if more_coming else [Wave(count, self.lanes)]
        affordable = min(_AHEAD_TASKS, _AHEAD_BYTES // max(self.model_bytes, 1))
        if self.size == 1:
            count = min(waiting, full + max(1, affordable) - ahead)
        elif ahead + count > max(affordable, 2 * full) or (count < full and more_coming):
            count = 0  # a part-filled wave is held back while later sends could still fill it
        # Half cohorts at the end of a long send let the lanes finish together.
        is_tail = not more_coming and count == waiting and ahead >= full and count >= 8 * self.lanes
        return [Wave(count, self.lanes * (1 + is_tail))] if count > 0 else []

    def _unblock(self, waiting: int, ahead: int) -> list[Wave]:
        """An asynchronous workflow is waiting for a task that has not been started."""
        full, urgent, spare = self.size * self.lanes, self.size // 2 * self.lanes, self.lanes - 1
        if urgent and spare and ahead >= 2 * full and waiting >= urgent + urgent // 2:
            # Half cohorts free it sooner, and the other lanes stay busy while it takes in the results that are ready.
            return [Wave(urgent, self.lanes), Wave(min(waiting - urgent, self.size * spare), spare)]
        count = min(waiting, full)
        # An uneven wave leaves lanes idle, and the tasks due last can wait for later sends to join them.
        return [Wave(count - count % self.lanes or count, self.lanes)]

    def cut[T](self, tasks: Sequence[T], lanes: int, work: Callable[[T], int]) -> list[list[T]]:
        """One cohort for each lane, of about equal work, with the longest tasks first in each."""
        if self.size == 1 or len(tasks) <= lanes:
            return [[task] for task in tasks]
        if len({work(task) for task in tasks}) == 1:  # in order, so that one cohort's results wait for no other's
            return [list(tasks[len(tasks) * lane // lanes : len(tasks) * (lane + 1) // lanes]) for lane in range(lanes)]
        cohorts: list[list[T]] = [[] for _ in range(lanes)]
        for rank, task in enumerate(sorted(tasks, key=work, reverse=True)):
            row, column = divmod(rank, lanes)
            cohorts[-1 - column if row % 2 else column].append(task)
        return cohorts
