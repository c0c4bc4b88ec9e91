"""Pools the losses of batches into the loss of all their examples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedctl import FLModel


class Mean(NamedTuple):
    """A mean, and its weight: how many things it is the mean of. The mean of nothing is NaN."""

    value: float
    weight: float


def pool(means: Tensor, counts: Tensor) -> list[Mean]:
    """One mean for each column, from a row for each batch. A batch in which nothing counts is left out."""
    counts = counts.double()
    totals = torch.where(counts == 0, 0, means.double() * counts).sum(0)
    counts = counts.sum(0)
    return list(map(Mean, (totals / counts).tolist(), counts.tolist()))


def pool_batches(batches: Sequence[tuple[Tensor, Tensor | float]]) -> Mean:
    """The same for a single list of each batch's mean and count."""
    means = torch.stack([mean for mean, _ in batches])
    counts = torch.tensor([float(count) for _, count in batches], dtype=torch.float64, device=means.device)
    return pool(means[:, None], counts[:, None])[0]


def reporting(metrics: Mapping[str, Mean], examples: int) -> FLModel:
    """A result that holds the metrics, with the weights by which the engine pools them over chunks and clients."""
    values = {name: mean.value for name, mean in metrics.items()}
    weights = {name: mean.weight for name, mean in metrics.items() if mean.weight != examples}
    return FLModel(metrics=values, metric_weights=weights or None, num_samples=examples)
