"""Reply delays, in seconds on the job clock. ``typical(count)`` ranks the clients for samplers that go by speed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from fedctl import Plan, Population, Problem, Work
from fedctl_plugins.behaviour.sizes import data_sizes

_PATH = "clients.reply_delay"


class _Random(ABC):
    per_client: bool
    _drawn: NDArray[np.float64] | None = None

    @abstractmethod
    def _draw(self, rng: np.random.Generator, size: int | None) -> Any: ...

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        if self.per_client:
            self._drawn = self._draw(rng, len(population.clients))

    def __call__(self, client: int, rng: np.random.Generator) -> float:
        return float(self._draw(rng, None) if self._drawn is None else self._drawn[client])

    def typical(self, count: int) -> NDArray[np.float64]:
        return np.ones(count) if self._drawn is None else self._drawn


@dataclass
class Lognormal(_Random):
    """A log-normal delay.

    Args:
        median: Seconds.
        sigma: The standard deviation of the delay's logarithm.
        per_client: Draw once for each client, not afresh for each task.
    """

    median: PositiveFloat = 1
    sigma: NonNegativeFloat = 1
    per_client: bool = False

    def _draw(self, rng: np.random.Generator, size: int | None) -> Any:
        return self.median * rng.lognormal(0, self.sigma, size)


@dataclass
class Pareto(_Random):
    """A heavy-tailed delay: the chance that it exceeds `x` is `(scale / x) ** shape`.

    Args:
        scale: The shortest delay, in seconds.
        shape: Smaller gives a heavier tail. At 2 or less the variance is infinite, and at 1 or less the mean.
        per_client: Draw once for each client, not afresh for each task.
    """

    scale: PositiveFloat = 1
    shape: Annotated[float, Field(ge=0.1)] = 1.5
    per_client: bool = False

    def _draw(self, rng: np.random.Generator, size: int | None) -> Any:
        return self.scale * (1 + rng.pareto(self.shape, size))


class DelayGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    fraction: Annotated[float, Field(gt=0, le=1)]
    delay: NonNegativeFloat


@dataclass
class Groups:
    """Groups of clients, each with a fixed delay. The first clients form the first group.

    Args:
        groups: Each is `{"fraction": ..., "delay": ...}`. The fractions sum to 1.
    """

    groups: Annotated[list[DelayGroup], Field(min_length=1)]

    def __post_init__(self) -> None:
        if not math.isclose(total := sum(group.fraction for group in self.groups), 1, abs_tol=1e-6):
            raise ValueError(f"the groups' fractions must sum to 1, but sum to {total:.9g}")

    def _sizes(self, count: int) -> NDArray[np.int64]:
        ends = np.cumsum([group.fraction for group in self.groups])
        return np.array(np.diff(np.floor(ends / ends[-1] * count + 0.5), prepend=0), dtype=np.int64)

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        count = plan.spec.clients.count
        for number in np.flatnonzero(self._sizes(count) == 0):
            yield Problem(f"{_PATH}.groups[{number}].fraction", f"is too small to hold one of the {count} clients")

    def typical(self, count: int) -> NDArray[np.float64]:
        return np.repeat([float(group.delay) for group in self.groups], self._sizes(count))

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._seconds = self.typical(len(population.clients))

    def __call__(self, client: int, rng: np.random.Generator) -> float:
        return float(self._seconds[client])


@dataclass
class Device:
    """FedScale's cost model (Lai et al. 2022): three times the forward passes, and the bytes down and up.

    Args:
        computation: Milliseconds for the forward pass of one example: a number, or a list with one per client.
        communication: Bandwidth in kbit/s: a number, or a list with one per client.
        sigma: Spread the clients: each one's two figures are scaled by log-normal factors with this deviation.
        model_size: In kbit, to stand in for a larger model: all that travels is scaled alike. By default, its own.
    """

    computation: NonNegativeFloat | list[NonNegativeFloat] = 10
    communication: PositiveFloat | list[PositiveFloat] = 10_000
    sigma: NonNegativeFloat = 0
    model_size: NonNegativeFloat | None = None

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        count = plan.spec.clients.count
        for name, value in (("computation", self.computation), ("communication", self.communication)):
            if isinstance(value, list) and len(value) != count:
                yield Problem(f"{_PATH}.{name}", f"has {len(value)} entries, but there are {count} clients")

    def bind(self, population: Population, rng: np.random.Generator) -> None:
        self._model_bytes = max(population.model_bytes, 1)
        kbit = self._model_bytes * 8 / 1000 if self.model_size is None else self.model_size
        spread = rng.lognormal(0, self.sigma, (2, len(population.clients)))
        self._example: NDArray[np.float64] = np.asarray(self.computation) * spread[0] / 1000
        self._transfer: NDArray[np.float64] = kbit / (np.asarray(self.communication) * spread[1])
        self._seconds = 3 * data_sizes(population, _PATH) * self._example + 2 * self._transfer

    def __call__(self, client: int, rng: np.random.Generator) -> float:
        """The seconds of one pass over the client's data, with the whole model sent each way."""
        return float(self._seconds[client])

    def of_work(self, client: int, work: Work, rng: np.random.Generator) -> float:
        """The seconds of one task."""
        passes = 3 if work.trains else 1  # a backward pass costs two forward ones
        transfers = (work.bytes_down + work.bytes_up) / self._model_bytes
        return float(passes * work.examples * self._example[client] + transfers * self._transfer[client])

    def typical(self, count: int) -> NDArray[np.float64]:
        """FederatedScope's measure of a device, which leaves out how much data it holds."""
        return self._transfer + self._example
