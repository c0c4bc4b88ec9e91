"""Reply delays, in seconds on the job clock."""

from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat


@dataclass
class Lognormal:
    """A log-normal delay, drawn afresh for each task.

    Args:
        median: Seconds.
        sigma: The standard deviation of the delay's logarithm.
    """

    median: PositiveFloat = 1
    sigma: NonNegativeFloat = 1

    def __call__(self, client: int, rng: np.random.Generator) -> float:
        return self.median * rng.lognormal(0, self.sigma)
