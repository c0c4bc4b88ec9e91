"""The losses whose class weights a job gives as a list, where PyTorch wants a tensor."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

Weights = list[Annotated[float, Field(ge=0)]] | None


def _tensor(weights: Weights) -> Tensor | None:
    return None if weights is None else torch.tensor(weights, dtype=torch.float32)


class CrossEntropy(nn.CrossEntropyLoss):
    """Cross-entropy of logits against class numbers.

    Args:
        weight: A weight for each class.
        label_smoothing: The share of each target that is spread evenly over the classes.
        ignore_index: A target that counts for nothing, such as padding.
    """

    def __init__(
        self,
        weight: Weights = None,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(_tensor(weight), ignore_index=ignore_index, label_smoothing=label_smoothing)


class NegativeLogLikelihood(nn.NLLLoss):
    """Cross-entropy of log-probabilities against class numbers.

    Args:
        weight: A weight for each class.
        ignore_index: A target that counts for nothing, such as padding.
    """

    def __init__(self, weight: Weights = None, ignore_index: int = -100) -> None:
        super().__init__(_tensor(weight), ignore_index=ignore_index)


class BinaryCrossEntropy(nn.BCEWithLogitsLoss):
    """Cross-entropy of logits against yes-or-no targets.

    Args:
        pos_weight: For each output, the weight of its positive examples.
    """

    def __init__(self, pos_weight: Weights = None) -> None:
        super().__init__(pos_weight=_tensor(pos_weight))
