"""Pools the metrics of several results, and knows in which direction the usual metrics improve."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fedctl.model import FLModel

# Direction goes by the last word of a metric's name, as in test_loss, dice_loss and top5_accuracy.
_LOWER_IS_BETTER = "loss error mae mse rmse mape nll perplexity ppl distance wer cer brier"
_HIGHER_IS_BETTER = "accuracy acc f1 auc auroc auprc precision recall sensitivity specificity dice iou miou r2 reward"
_DIRECTIONS: dict[str, Literal["min", "max"]] = {
    **dict.fromkeys(_LOWER_IS_BETTER.split(), "min"),
    **dict.fromkeys(_HIGHER_IS_BETTER.split(), "max"),
}
_NEUTRAL_ENDINGS = {"macro", "micro", "weighted", "mean", "score", "rate"}
_REVERSING_WORDS = {"neg", "negative", "minus", "inv", "inverse"}


def direction_of(metric: str) -> Literal["min", "max"] | None:
    """Whether a metric of this name is best at its least or its greatest, or None if the name does not say."""
    words = re.findall(r"[a-z0-9]+", metric.lower())
    while words and words[-1] in _NEUTRAL_ENDINGS:
        words.pop()
    if not words or _REVERSING_WORDS.intersection(words):
        return None
    return _DIRECTIONS.get(words[-1])


def plain(value: Any) -> Any:
    """A metric as Python numbers. A tensor, array or list that holds a single number becomes that number."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    single = value
    while isinstance(single, list | tuple) and len(single) == 1:
        [single] = single
    return single if isinstance(single, int | float) else value


class MetricsMean:
    """The weighted mean of each numeric metric, over the results that report a finite value of it.

    ``weights`` holds each mean's total weight. ``left_out`` holds the other values, by metric and then by client.
    """

    def __init__(self) -> None:
        self.weights: dict[str, float] = {}
        self.left_out: dict[str, dict[str | None, Any]] = {}
        self._sums: dict[str, float] = {}

    def add(self, metrics: Mapping[str, Any] | None, weight: float | None) -> None:
        """Add metrics that all have one weight."""
        if metrics and weight:
            for name, value in metrics.items():
                self._add(name, value, weight, None)

    def add_result(self, result: FLModel, weight: float | None = None) -> None:
        """Add a result's metrics, each by its ``metric_weights`` or else by ``num_samples``.

        A ``weight`` stands in for ``num_samples``, and scales the ``metric_weights`` alike.
        """
        examples = 1 if result.num_samples is None else result.num_samples
        weight = examples if weight is None else weight
        if not (result.metrics and weight):
            return
        own = result.metric_weights or {}
        for name, value in result.metrics.items():
            share = own[name] * (weight / (examples or weight)) if name in own else weight
            self._add(name, value if share else 0.0, share, result.client)

    def _add(self, name: str, value: Any, weight: float, client: str | None) -> None:
        if not (isinstance(value, int | float) and math.isfinite(value)):
            self.left_out.setdefault(name, {})[client] = value
            if not isinstance(value, float):
                return
            value = weight = 0.0
        self._sums[name] = self._sums.get(name, 0.0) + weight * float(value)
        self.weights[name] = self.weights.get(name, 0.0) + weight

    def result(self) -> dict[str, float]:
        """The means. One that nothing counted towards is NaN."""
        return {name: self._sums[name] / weight if weight else math.nan for name, weight in self.weights.items()}
