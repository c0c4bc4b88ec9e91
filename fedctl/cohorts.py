"""Decides which tasks run together, and how far workers compute ahead of the clock.

A client's bits can depend on the shape of its cohort. So with cohorts above one, every choice here follows from the
job and the machine's cores, never from the number of workers or from timing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
_AHEAD_BYTES = 64 << 20
_AHEAD_TASKS = 1024


@dataclass(frozen=True)
class CohortRule:
    size: int
    lanes: int
    model_bytes: int

    def wave(self, waiting: int, ahead: int, needed_now: bool, more_coming: bool) -> int:
        """How many of the earliest-due waiting tasks to start, given how many are started and not yet delivered."""
        full = self.size * self.lanes
        wave = min(waiting, full)
        if needed_now:
            # An uneven wave leaves lanes idle, and the tasks due last can wait for later sends to join them.
            return wave - wave % self.lanes if more_coming and wave > self.lanes else wave
        affordable = min(_AHEAD_TASKS, _AHEAD_BYTES // max(self.model_bytes, 1))
        if self.size == 1:
            return max(0, min(waiting, full + max(1, affordable) - ahead))
        # A part-filled wave is held back while later sends could still fill it.
        return wave if ahead + wave <= max(affordable, 2 * full) and (wave == full or not more_coming) else 0

    def cut(self, wave: Sequence[T], work: Callable[[T], int]) -> list[list[T]]:
        """One cohort for each lane, of about equal work, with the longest tasks first in each."""
        if self.size == 1 or len(wave) <= self.lanes:
            return [[task] for task in wave]
        cohorts: list[list[T]] = [[] for _ in range(self.lanes)]
        for rank, task in enumerate(sorted(wave, key=work, reverse=True)):
            row, column = divmod(rank, self.lanes)
            cohorts[-1 - column if row % 2 else column].append(task)
        return cohorts
