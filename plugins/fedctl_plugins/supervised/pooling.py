"""Pools the losses of batches into the loss of all their examples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, SupportsFloat

from fedctl import FLModel


class Mean(NamedTuple):
    """A mean, and its weight: how many things it is the mean of. The mean of nothing is NaN."""

    value: float
    weight: float


def pool(batches: Iterable[Sequence[SupportsFloat]]) -> Mean:
    """The mean over batches, from each one's mean and count. A batch in which nothing counts is left out."""
    total = weight = 0.0
    for mean, count in batches:
        if count := float(count):
            total += float(mean) * count
            weight += count
    return Mean(total / weight if weight else math.nan, weight)


def reporting(metrics: Mapping[str, Mean], examples: int) -> FLModel:
    """A result that holds the metrics, with the weights by which the engine pools them over chunks and clients."""
    values = {name: mean.value for name, mean in metrics.items()}
    weights = {name: mean.weight for name, mean in metrics.items() if mean.weight != examples}
    return FLModel(metrics=values, metric_weights=weights or None, num_samples=examples)
