"""A partition gives each example the index of the client that owns it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fedctl import Examples, Problem, SpecError, iid
from fedctl_plugins.data.sources import rows_by_value


@dataclass
class Iid:
    """Equal random shares."""

    def __call__(self, examples: Examples, clients: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return iid(examples, clients, rng)


@dataclass
class Dirichlet:
    """Each class is shared out in proportions drawn from a Dirichlet distribution. Shares differ in size.

    Args:
        alpha: Smaller is more skewed, and can leave a client with no data.
    """

    alpha: PositiveFloat = 0.5

    def __call__(self, examples: Examples, clients: int, rng: np.random.Generator) -> NDArray[np.int64]:
        owners = np.empty(len(examples), dtype=np.int64)
        for _, members in rows_by_value(examples.labels):
            owners[members] = rng.choice(clients, len(members), p=rng.dirichlet(np.full(clients, self.alpha)))
        return owners


@dataclass
class Shards:
    """Sort by class, cut into equal shards, and deal some to each client (McMahan et al. 2017).

    Args:
        per_client: How many shards a client gets, and so about how many classes it sees.
    """

    per_client: PositiveInt = 2

    def __call__(self, examples: Examples, clients: int, rng: np.random.Generator) -> NDArray[np.int64]:
        size, shards = len(examples), clients * self.per_client
        if shards > size:
            raise SpecError([Problem("data.partition", f"cannot cut {size} examples into {shards} shards")])
        owners = np.empty(size, dtype=np.int64)
        dealt = rng.permutation(shards) % clients
        owners[np.argsort(examples.labels, kind="stable")] = dealt[np.arange(size) * shards // size]
        return owners


@dataclass
class Quantity:
    """Random shares whose sizes follow a Dirichlet distribution. Every client sees about the same mix of classes.

    Args:
        alpha: Smaller makes the sizes more unequal.
        min_size: The fewest examples that a client gets.
    """

    alpha: PositiveFloat = 0.5
    min_size: NonNegativeInt = 1

    def __call__(self, examples: Examples, clients: int, rng: np.random.Generator) -> NDArray[np.int64]:
        if (spare := len(examples) - clients * self.min_size) < 0:
            message = f"{len(examples)} examples are too few to give {clients} clients {self.min_size} each"
            raise SpecError([Problem("data.partition", message)])
        sizes = self.min_size + rng.multinomial(spare, rng.dirichlet(np.full(clients, self.alpha)))
        return rng.permutation(np.repeat(np.arange(clients), sizes))
