"""Ways to choose among the idle clients.

Trying random clients costs the same for a million as for a thousand, so all are visited only when few are idle.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from fedctl import IdleClients, Plan, Population, Problem
from fedctl_plugins.behaviour.sizes import data_sizes

_PATH = "clients.sampler"
_MOST_BATCHES = 8


def _tries(count: int, idle: IdleClients, draw: Callable[[int], NDArray[np.int64]]) -> Iterator[int]:
    """Random clients, for as long as trying them is likely to cost less than visiting all."""
    size = 2 * count + 8
    if 4 * count <= idle.total:
        for _ in range(min(_MOST_BATCHES, max(1, idle.total // (100 * size)))):
            yield from draw(size).tolist()


def _first_idle(count: int, idle: IdleClients, draws: Iterable[int]) -> list[int]:
    chosen: dict[int, None] = {}
    for index in draws:
        if index in idle:
            chosen[index] = None
            if len(chosen) == count:
                break
    return list(chosen)


@dataclass
class Uniform:
    """Every idle client is equally likely."""

    def __call__(self, count: int, idle: IdleClients, rng: np.random.Generator) -> list[int]:
        chosen = _first_idle(count, idle, _tries(count, idle, lambda size: rng.integers(idle.total, size=size)))
        return chosen if len(chosen) == count else rng.permutation(idle.indices())[:count].tolist()


class _Proportional:
    """Draws without replacement. Clients of weight 0 come only when no other is idle."""

    def _weigh(self, weights: NDArray[np.float64]) -> None:
        self._weights, self._cumulative = weights, np.cumsum(weights)

    def __call__(self, count: int, idle: IdleClients, rng: np.random.Generator) -> list[int]:
        total = self._cumulative[-1]
        tries = _tries(count, idle, lambda size: self._cumulative.searchsorted(rng.random(size) * total, side="right"))
        chosen = _first_idle(count, idle, tries) if total else []
        if len(chosen) < count:
            # Sorting by exponential keys over the weights is the same as drawing one by one.
            rest = rng.permutation(np.setdiff1d(idle.indices(), chosen, assume_unique=True))
            with np.errstate(divide="ignore"):
                keys = rng.exponential(size=len(rest)) / self._weights[rest]
            chosen += rest[np.argsort(keys, kind="stable")[: count - len(chosen)]].tolist()
        return chosen


class _BySpeed:
    def check_job(self, plan: Plan) -> Iterator[Problem]:
        if not hasattr(plan.delay, "typical"):
            yield Problem(_PATH, "goes by the clients' speed, so clients.reply_delay needs a typical(count) method")


@dataclass
class Weighted(_Proportional):
    """A client's chance is proportional to its number of examples."""

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._weigh(data_sizes(population, _PATH).astype(np.float64))


@dataclass
class Responsiveness(_Proportional, _BySpeed):
    """A client's chance is proportional to the square root of its usual delay, to make up for slow ones' absence."""

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._weigh(np.sqrt(population.delay.typical(len(population.clients))))


@dataclass
class Group(_BySpeed):
    """Clients that are drawn together have similar speeds: it walks through shuffled bins, skipping busy clients.

    Args:
        num_groups: How many bins of equal size to sort the clients into, by their usual delay.
    """

    num_groups: PositiveInt = 10

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        ranked = np.argsort(population.delay.typical(len(population.clients)), kind="stable")
        bins = min(self.num_groups, len(ranked))
        self._bins = np.split(ranked, np.arange(1, bins) * (len(ranked) // bins))
        # A walk follows from its seed, so a checkpoint needs only two numbers.
        self.state = {"seed": int(rng.integers(2**63)), "position": 0}
        self._walks: dict[int, NDArray[np.int64]] = {}

    def _walk(self) -> NDArray[np.int64]:
        if (seed := self.state["seed"]) not in self._walks:
            rng = np.random.default_rng(seed)
            order = rng.permutation(len(self._bins))
            self._walks = {seed: np.concatenate([rng.permutation(self._bins[number]) for number in order])}
        return self._walks[seed]

    def _onward(self, idle: IdleClients, rng: np.random.Generator) -> Iterator[int]:
        """The rest of this walk and all of the next, which between them hold every client."""
        for is_next in (False, True):
            if is_next:
                self.state = {"seed": int(rng.integers(2**63)), "position": 0}
            for position in _positions(self._walk(), self.state["position"], idle):
                self.state["position"] = position + 1
                yield int(self._walk()[position])

    def __call__(self, count: int, idle: IdleClients, rng: np.random.Generator) -> list[int]:
        return _first_idle(count, idle, self._onward(idle, rng))


def _positions(walk: NDArray[np.int64], start: int, idle: IdleClients) -> Iterator[int]:
    """Each position for as long as trying them costs less than visiting all clients, and then those of the idle."""
    end = min(start + 16 + idle.total // 100, len(walk))
    yield from range(start, end)
    if end < len(walk):
        yield from map(int, end + np.flatnonzero(np.isin(walk[end:], idle.indices(), kind="table")))
