"""Learning-rate schedules. Each maps a round, and the number of rounds if known, to a factor on the rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

Schedule = Callable[[int, int | None], float]


@dataclass(frozen=True)
class Exponential:
    """Multiplies the learning rate by `gamma` over every `every` rounds.

    Args:
        gamma: The factor.
        every: The rounds that one factor is spread over.
        staircase: Apply each factor all at once, at the end of its rounds.
    """

    gamma: Annotated[float, Field(gt=0)] = 0.99
    every: Annotated[int, Field(gt=0)] = 1
    staircase: bool = False

    def __call__(self, current_round: int, total_rounds: int | None) -> float:
        return math.pow(self.gamma, current_round // self.every if self.staircase else current_round / self.every)


@dataclass(frozen=True)
class Step:
    """Multiplies the learning rate by `gamma` at chosen rounds.

    Args:
        every: Lower the rate after each stretch of this many rounds.
        milestones: Or lower it at the start of each of these rounds.
        gamma: The factor.
    """

    every: Annotated[int, Field(gt=0)] | None = None
    milestones: tuple[Annotated[int, Field(ge=0)], ...] = ()
    gamma: Annotated[float, Field(gt=0)] = 0.1

    def __post_init__(self) -> None:
        if (self.every is None) == (not self.milestones):
            raise ValueError("a step schedule needs either `every` or `milestones`")

    def __call__(self, current_round: int, total_rounds: int | None) -> float:
        drops = current_round // self.every if self.every else sum(m <= current_round for m in self.milestones)
        return math.pow(self.gamma, drops)


@dataclass(frozen=True)
class Cosine:
    """Lowers the learning rate along half a cosine.

    Args:
        rounds: The round at which the rate reaches its floor. By default, the end of the workflow.
        floor: The final rate, as a share of the optimiser's.
        warmup: The first rounds, over which the rate rises in a straight line.
    """

    rounds: Annotated[int, Field(gt=0)] | None = None
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    warmup: Annotated[int, Field(ge=0)] = 0

    def __call__(self, current_round: int, total_rounds: int | None) -> float:
        end = self.rounds or total_rounds
        if end is None:
            raise ValueError("this workflow does not say how many rounds it has: set the cosine schedule's `rounds`")
        if current_round < self.warmup:
            return (current_round + 1) / (self.warmup + 1)
        progress = min(1.0, (current_round - self.warmup) / max(1, end - self.warmup))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
