"""Folding results into one, as they arrive."""

from collections.abc import Mapping
from typing import Any, Protocol

from fedctl.metrics import MetricsMean
from fedctl.model import FLModel
from fedctl.params import Params


class Aggregator(Protocol):
    def add(self, result: FLModel) -> None:
        """Fold in one result, without changing it."""

    def result(self) -> Any:
        """What the results so far add up to."""


class WeightedMean:
    """The mean of models, weighted by ``num_samples``, in the memory of one. Sums run in float32 or wider.

    Args:
        client_weights: A further factor for some clients, by name.
    """

    def __init__(self, client_weights: Mapping[str, float] | None = None) -> None:
        self._client_weights = client_weights or {}
        self._mean: Params | None = None
        self._metrics = MetricsMean()
        self._weight = 0.0

    def add(self, result: FLModel) -> None:
        weight = 1 if result.num_samples is None else result.num_samples
        weight *= self._client_weights.get(result.client or "", 1)
        self._metrics.add_result(result, weight)
        if result.params is None or not weight:
            return
        self._weight += weight
        # A running mean needs no first copy and no final division, and cannot overflow.
        if self._mean is None:
            self._mean = result.params.widened()
        else:
            self._mean.lerp_(result.params, weight / self._weight)

    def result(self) -> FLModel:
        """Its params are None if nothing with any weight was added."""
        params = None if self._mean is None else self._mean.narrowed()
        return FLModel(params=params, metrics=self._metrics.result(), num_samples=self._weight)
