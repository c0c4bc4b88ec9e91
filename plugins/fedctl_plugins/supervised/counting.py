"""Finds out what a batch's loss is the mean of, so that batches can be pooled into the loss of the whole set.

That is usually the batch's examples. With ignored labels or class weights it is the labels that count, which only the
code that computes the loss knows.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .losses import in_precision_of

_CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
_DIVISIONS = ("div", "divide", "true_divide", "__truediv__")
_KEEP_A_TOTAL = ("sum", "neg", "__neg__")


class ClassLoss(NamedTuple):
    """One call of `cross_entropy` or `nll_loss` on class numbers."""

    scores: Tensor
    labels: Tensor
    ignore_index: int
    result: Tensor


class LossWatch(TorchFunctionMode):
    """While active, notes the class losses that are computed and how they are averaged.

    It also gives a mean over nothing a gradient of zero, where PyTorch's would be NaN.
    """

    def __init__(self, has_token_labels: bool) -> None:
        super().__init__()
        self.class_losses: list[ClassLoss] = []
        # Elsewhere `logsumexp` is more likely a ranking or survival loss than a cross-entropy written out.
        self._sources = ("log_softmax", "logsumexp") if has_token_labels else ("log_softmax",)
        self._label_counts: list[Tensor] = []
        self._count_by_hand: Tensor | float | None = None
        # The losses of single labels, what is computed from them, and their totals.
        self._unaveraged: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @property
    def count(self) -> Tensor | float | None:
        """How many labels the loss is the mean of, or None if it was not seen to be such a mean."""
        if self._label_counts:
            return sum(self._label_counts[1:], self._label_counts[0])
        return self._count_by_hand

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CLASS_LOSSES:
            return self._class_loss(func, *args, **kwargs)
        name = getattr(func, "__name__", "")
        is_unaveraged = bool(self._unaveraged) and any(id(arg) in self._unaveraged for arg in args)
        if is_unaveraged and name in _DIVISIONS and not kwargs and all(map(_is_number, args)):
            return self._divide(func, *args)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if name in self._sources or (is_unaveraged and (result.dim() or name in _KEEP_A_TOTAL)):
            self._unaveraged[id(result)] = result
        elif is_unaveraged and name == "mean" and args[0].dim() and self._count_by_hand is None:
            self._count_by_hand = args[0].numel()
        return result

    def _class_loss(self, func: Callable[..., Tensor], scores: Tensor, labels: Tensor, **options: Any) -> Tensor:
        weight = options["weight"] = in_precision_of(scores, options["weight"])
        if labels.is_floating_point():
            return func(scores, labels, **options)
        reduction = options["reduction"]
        if options["size_average"] is not None or options["reduce"] is not None:
            reduction = torch.nn._reduction.legacy_get_string(options["size_average"], options["reduce"], False)
        if reduction != "mean":
            result = func(scores, labels, **options)
            self._unaveraged[id(result)] = result
        elif weight is None:
            result = func(scores, labels, **options)
            self._label_counts.append(count_labels(labels, options["ignore_index"]))
        else:
            count = _weigh_labels(labels, options["ignore_index"], weight)
            # Where all of a batch's classes weigh nothing, any other weights avoid the division by zero.
            result = func(scores, labels, **options | {"weight": weight + (count == 0)}) * (count != 0)
            self._label_counts.append(count)
        self.class_losses.append(ClassLoss(scores, labels, options["ignore_index"], result))
        return result

    def _divide(self, func: Callable[..., Tensor], total: Any, count: Any) -> Tensor:
        if id(count) in self._unaveraged:  # a ratio of two losses, and no mean
            return func(total, count)
        # Code that expects an empty batch divides by 1, or by less, in place of 0.
        is_empty = (total == 0) & (count <= 1)
        if self._count_by_hand is None:
            self._count_by_hand = (count * ~is_empty).detach()
        return func(total, count + (is_empty & (count == 0)).to(torch.int64))


def count_labels(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels != ignore_index).sum()


def _weigh_labels(labels: Tensor, ignore_index: int, weight: Tensor) -> Tensor:
    counted = labels != ignore_index
    classes = labels.long().clamp(0, len(weight) - 1)  # the loss itself says what is wrong with any other label
    return (weight.detach()[classes] * counted).sum(dtype=torch.promote_types(weight.dtype, torch.float32))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() == 0)
