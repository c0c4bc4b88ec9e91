"""The losses whose class weights a job gives as a list, where PyTorch wants a tensor, and those that are refused."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

Weights = list[Annotated[float, Field(ge=0)]] | None


def in_precision_of(scores: Tensor, weights: Tensor | None) -> Tensor | None:
    """Class weights in the dtype in which a loss takes these scores. Under autocast that is at least float32."""
    is_autocast = torch.is_autocast_enabled(scores.device.type)
    dtype = torch.promote_types(scores.dtype, torch.float32) if is_autocast else scores.dtype
    return weights if weights is None or weights.dtype is dtype else weights.to(dtype)


def fault_of(loss: nn.Module) -> str | None:
    """Why a loss cannot be trained on as it is, or None."""
    for name, weight in loss.named_parameters():
        if weight.requires_grad:
            return (
                f"has the trainable weight {name!r}, but only the model's are trained: "
                "move it into the model, or freeze it with requires_grad_(False)"
            )
    is_smoothed = isinstance(loss, nn.CrossEntropyLoss) and loss.label_smoothing and loss.reduction == "mean"
    if is_smoothed and isinstance(loss.weight, Tensor) and not loss.weight.all():
        return (
            "has a class weight of 0 and label smoothing, so a batch of that class alone has a loss of NaN: "
            "leave the class out with ignore_index, or give it a weight above 0"
        )
    return None


def _tensor(weights: Weights, dtype: torch.dtype = torch.float32) -> Tensor | None:
    return None if weights is None else torch.tensor(weights, dtype=dtype)


class _Weighted(nn.Module):
    """A loss that keeps its class weights unrounded too, for a model in float64."""

    unrounded: Tensor | None

    def _keep_unrounded(self, weights: Weights) -> None:
        self.register_buffer("unrounded", _tensor(weights, torch.float64), persistent=False)

    def _weights_for(self, scores: Tensor, rounded: Tensor | None) -> Tensor | None:
        return self.unrounded if scores.dtype is torch.float64 else in_precision_of(scores, rounded)


class CrossEntropy(nn.CrossEntropyLoss, _Weighted):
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
        self._keep_unrounded(weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        return F.cross_entropy(
            input, target, self._weights_for(input, self.weight), reduction=self.reduction, **options
        )


class NegativeLogLikelihood(nn.NLLLoss, _Weighted):
    """Cross-entropy of log-probabilities against class numbers.

    Args:
        weight: A weight for each class.
        ignore_index: A target that counts for nothing, such as padding.
    """

    def __init__(self, weight: Weights = None, ignore_index: int = -100) -> None:
        super().__init__(_tensor(weight), ignore_index=ignore_index)
        self._keep_unrounded(weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight = self._weights_for(input, self.weight)
        return F.nll_loss(input, target, weight, ignore_index=self.ignore_index, reduction=self.reduction)


class BinaryCrossEntropy(nn.BCEWithLogitsLoss, _Weighted):
    """Cross-entropy of logits against yes-or-no targets.

    Args:
        pos_weight: For each output, the weight of its positive examples.
    """

    def __init__(self, pos_weight: Weights = None) -> None:
        super().__init__(pos_weight=_tensor(pos_weight))
        self._keep_unrounded(pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        pos_weight = self._weights_for(input, self.pos_weight)
        return F.binary_cross_entropy_with_logits(input, target, reduction=self.reduction, pos_weight=pos_weight)
