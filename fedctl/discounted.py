"""FederatedScope's aggregator for asynchronous training (Xie et al. 2023)."""

import math

from fedctl.metrics import MetricsMean
from fedctl.model import FLModel, ParamsType
from fedctl.params import Params


class DiscountedMean:
    """The weighted mean of deltas, each scaled by `(1 + staleness) ** -staleness_discount_factor`.

    The weights are not normalised again after the discount, so a stale batch makes a smaller step. It takes the
    memory of one model, and sums in float32 or wider.

    Args:
        staleness_discount_factor: The exponent of the discount; 0 is none.
        ignore_weight: Weight every result equally, not by its `num_samples`. One with no examples never counts.
        staleness_toleration: Leave out a result that is more rounds old than this; by default, none.
    """

    def __init__(
        self,
        staleness_discount_factor: float = 1.0,
        ignore_weight: bool = False,
        staleness_toleration: int | None = None,
    ) -> None:
        self._exponent, self._ignore_weight = -staleness_discount_factor, ignore_weight
        self._toleration = math.inf if staleness_toleration is None else staleness_toleration
        self._sum: Params | None = None
        self._metrics = MetricsMean()
        self._weight = 0.0
        self.count = 0  # the results that went into the mean

    def add(self, result: FLModel) -> None:
        """Fold in a task's result, or a ``DIFF`` model. A lost or skipped task adds nothing."""
        if result.error is not None or result.num_samples == 0 or result.staleness > self._toleration:
            return
        if result.staleness < 0:
            raise ValueError(f"{result.client or 'a result'} has a staleness of {result.staleness}")
        delta = _wide_delta(result)
        weight = 1 if self._ignore_weight or result.num_samples is None else result.num_samples
        factor = weight * float(1 + result.staleness) ** self._exponent
        self._sum = delta.mul_(factor) if self._sum is None else self._sum.add_(delta, factor)
        self._metrics.add_result(result, weight)
        self._weight += weight
        self.count += 1

    def result(self) -> FLModel:
        """Its params are the step to add to the current model, or None if nothing with any weight was added."""
        if self._sum is None:
            return FLModel(metrics={}, num_samples=0)
        step = self._sum / self._weight
        return FLModel(ParamsType.DIFF, step, metrics=self._metrics.result(), num_samples=self._weight)


def _wide_delta(result: FLModel) -> Params:
    if result.params is None:
        raise ValueError(f"{result.client or 'a client'} returned no params")
    if result.params_type == ParamsType.DIFF:
        return result.params.widened()
    if result._base is None:
        raise ValueError("only a task's result or a DIFF model has a delta to aggregate")
    return result.params.widened() - result._base
