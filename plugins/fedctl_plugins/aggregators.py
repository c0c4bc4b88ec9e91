"""Ways to combine a round's models. The robust ones hold all of them until the round ends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from fedctl import FLModel, Params, Registry, Role, WeightedMean, hookimpl

_CPU_BLOCK = 1 << 19  # elements, so that a block stays in the cache
_ACCELERATOR_BLOCK = 1 << 25
_FEW_ROWS = 16


def mean() -> WeightedMean:
    """The mean of the models, weighted by their clients' examples."""
    return WeightedMean()


class Robust(ABC):
    """Collects the models of the clients that had data."""

    def __post_init__(self) -> None:
        self._results: list[FLModel] = []

    def add(self, result: FLModel) -> None:
        if result.params is not None and result.num_samples != 0:
            first = self._results[0].params if self._results else result.params.snapshot()
            self._results.append(FLModel(params=first.like(result.params), num_samples=result.num_samples or 1))

    def result(self) -> FLModel:
        """Its params are None if too few models came."""
        return FLModel(params=self.combine(self._results) if self._results else None)

    @abstractmethod
    def combine(self, results: Sequence[FLModel]) -> Params | None: ...


@dataclass
class Median(Robust):
    """The median of each coordinate (Yin et al. 2018). Example counts play no part."""

    def combine(self, results: Sequence[FLModel]) -> Params:
        return _trimmed_mean([result.params for result in results], cut=(len(results) - 1) // 2)


@dataclass
class TrimmedMean(Robust):
    """The mean of each coordinate without its extremes (Yin et al. 2018). Example counts play no part.

    Args:
        beta: The fraction of the values to drop at each end, rounded down.
    """

    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2

    def combine(self, results: Sequence[FLModel]) -> Params:
        cut = math.floor(round(self.beta * len(results), 9))  # 0.29 * 100 is 28.999999999999996
        return _trimmed_mean([result.params for result in results], min(cut, (len(results) - 1) // 2))


@dataclass
class Krum(Robust):
    """The model that lies closest to its neighbours, or the mean of several such (Blanchard et al. 2017).

    Args:
        num_malicious: How many attackers a round must withstand. It needs more than `2 * num_malicious + 2` models.
        select: How many of the best-scoring models to average (Multi-Krum).
        weighted: Weight those by their clients' examples, as Flower does. The paper does not.
    """

    num_malicious: NonNegativeInt = 0
    select: PositiveInt = 1
    weighted: bool = True

    @property
    def min_results(self) -> int:
        """With fewer, an attacker's model could be chosen."""
        attackers = self.num_malicious
        return max(2 * attackers + 3, attackers + self.select) if attackers else 1

    def combine(self, results: Sequence[FLModel]) -> Params | None:
        if len(results) < self.min_results:
            return None
        neighbours = max(1, len(results) - self.num_malicious - 2)
        nearest = _squared_distances([result.params for result in results]).sort().values[:, : neighbours + 1]
        average = WeightedMean()
        for index in nearest.sum(dim=1).argsort(stable=True)[: self.select].tolist():
            average.add(results[index] if self.weighted else FLModel(params=results[index].params))
        return average.result().params


def _blocks(flats: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Stretches of one flat buffer, in float32 or wider, with a row for each model."""
    rows = [flat.view(flat.dtype.to_real()) for flat in flats]
    width = max(2048, (_CPU_BLOCK if rows[0].is_cpu else _ACCELERATOR_BLOCK) // len(rows))
    width = width // 32 * 32 + 16  # rows a power of two apart would evict each other from the cache
    for start in range(0, len(rows[0]), width):
        block = torch.stack([row[start : start + width] for row in rows])
        yield slice(start, start + width), block.to(torch.promote_types(block.dtype, torch.float32))


def _trimmed_mean(models: Sequence[Params], cut: int) -> Params:
    combined, kept = models[0].empty_like(), len(models) - 2 * cut
    for group, out, *flats in zip(
        combined.layout.groups, combined.writable_flats(), *(model.flats for model in models), strict=True
    ):
        if group.role is Role.COUNTER:
            out.copy_(torch.stack(flats).amax(dim=0))
            continue
        for stretch, block in _blocks(flats):
            rows = _sorted_rows(block)[cut : cut + kept]
            # Dividing first cannot overflow, and the clamp keeps a value on which all agree exact.
            out.view(out.dtype.to_real())[stretch] = (rows / kept).sum(dim=0).clamp_(rows[0], rows[-1])
    return combined


def _sorted_rows(block: Tensor) -> Tensor:
    """Sorts each column. The block may be changed."""
    if not block.is_cpu:
        return block.sort(dim=0).values
    if len(block) > _FEW_ROWS:
        columns = block.numpy().T.copy()
        columns.sort()  # NumPy's sort is vectorised, and PyTorch's is not
        return torch.from_numpy(columns).T
    # A call for each short column would cost more than its sorting. Swapping neighbouring rows sorts all at once.
    for phase in range(len(block)):
        upper, lower = block[phase % 2 : -1 : 2], block[phase % 2 + 1 :: 2]
        smaller = torch.minimum(upper, lower)
        torch.maximum(upper, lower, out=lower)
        upper.copy_(smaller)
    return block


def _squared_distances(models: Sequence[Params]) -> Tensor:
    """Between each pair, over weights and buffers. Subtracting first keeps large, close models apart."""
    count = len(models)
    pairs = torch.zeros(count * (count - 1) // 2, dtype=torch.float64)
    for group, *flats in zip(models[0].layout.groups, *(model.flats for model in models), strict=True):
        if group.role is not Role.COUNTER:
            for _, block in _blocks(flats):
                pairs += torch.pdist(block).cpu().double().square()
    distances = torch.zeros(count, count, dtype=torch.float64)
    distances[tuple(torch.triu_indices(count, count, offset=1))] = pairs
    return distances + distances.T


@hookimpl
def register(registry: Registry) -> None:
    for name, aggregator in {"mean": mean, "median": Median, "trimmed_mean": TrimmedMean, "krum": Krum}.items():
        registry.add("aggregator", name, aggregator)
