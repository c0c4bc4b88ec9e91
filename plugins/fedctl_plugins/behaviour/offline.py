"""When clients are out of reach. ``online`` gives the start and end of each one's present or next period online."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedctl import Plan, Population, Problem, suggestion

Spans = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass
class Periodic:
    """Every client is online and offline by turns, each at a random phase of its own.

    Args:
        online_seconds: The length of a period online. A task must fit in it.
        offline_seconds: The length of a period offline.
    """

    online_seconds: PositiveFloat
    offline_seconds: PositiveFloat

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._period = self.online_seconds + self.offline_seconds
        self._phases = rng.uniform(0, self._period, len(population.clients))

    def online(self, clients: NDArray[np.int64], now: float) -> Spans:
        phases = self._phases[clients]
        cycles = np.floor((now - phases) / self._period)
        cycles += phases + cycles * self._period + self.online_seconds <= now
        starts = phases + cycles * self._period
        return starts, starts + self.online_seconds


@dataclass
class Periods:
    """The named clients are offline at given times, and the others never.

    Args:
        clients: By name, a list of `[start, end]` in seconds on the job clock. An `end` of null is for good.
    """

    clients: dict[str, list[Annotated[list[NonNegativeFloat | None], Field(min_length=2, max_length=2)]]]

    def __post_init__(self) -> None:
        self._spans = {name: _online_between(name, periods) for name, periods in self.clients.items()}

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        names = plan.workload.names
        for name in self.clients:
            if name not in names:
                hint = suggestion(name, names[:30])
                yield Problem(f"clients.offline.clients.{name}", f"there is no such client{hint}")

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._by_index = {population.clients.index_of(name): spans for name, spans in self._spans.items()}
        self._is_listed = np.zeros(len(population.clients), dtype=bool)
        self._is_listed[list(self._by_index)] = True

    def online(self, clients: NDArray[np.int64], now: float) -> Spans:
        starts, ends = np.zeros(len(clients)), np.full(len(clients), math.inf)
        for row in np.flatnonzero(self._is_listed[clients]):
            own_starts, own_ends = self._by_index[clients[row]]
            span = own_ends.searchsorted(now, side="right")
            starts[row], ends[row] = own_starts[span], own_ends[span]
        return starts, ends


def _online_between(name: str, periods: list[list[float | None]]) -> Spans:
    """The gaps between periods offline, which may overlap. The last starts at infinity if the client never returns."""
    offline = []
    for start, end in periods:
        if start is None or (end is not None and end <= start):
            raise ValueError(f"each period of {name!r} needs a start, and an end after it, but got {[start, end]}")
        offline.append((start, math.inf if end is None else end))
    starts, ends = [0.0], []
    for start, end in sorted(offline):
        if start > starts[-1]:
            ends.append(start)
            starts.append(end)
        else:
            starts[-1] = max(starts[-1], end)
    return np.array(starts), np.array([*ends, math.inf])
