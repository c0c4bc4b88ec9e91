"""How a label for each token lines up with the tokens, and with the labels that a model's own loss scores."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .counting import ClassLoss

_NEARLY_ALL = 0.9  # the rest may be padding that only the labels have


class Alignment(Enum):
    """What the label at each position is."""

    SAME = "the token at that position"
    NEXT = "the token after it"
    OTHER = "neither"


def has_token_labels(target: Any) -> bool:
    """Whether an example has a class for each of its tokens or pixels."""
    return isinstance(target, Tensor) and target.dim() > 1 and not target.is_floating_point()


def alignment_of(args: Sequence[Any], kwargs: Mapping[str, Any], labels: Tensor) -> Alignment | None:
    """Going by a model's arguments for one batch. None if that batch cannot tell."""
    tokens = kwargs.get("input_ids", next(iter((*args, *kwargs.values())), None))
    if not has_token_labels(tokens) or tokens.shape != labels.shape or labels.dim() != 2 or labels.shape[1] < 2:
        return Alignment.OTHER
    here, following, labels = tokens[:, :-1], tokens[:, 1:], labels[:, :-1]
    telling = (here != following) & (labels >= 0)
    if not telling.any():
        return None
    for alignment, candidates in ((Alignment.SAME, here), (Alignment.NEXT, following)):
        if (labels == candidates)[telling].float().mean() >= _NEARLY_ALL:
            return alignment
    return Alignment.OTHER


def takes_as_given(call: ClassLoss, labels: Tensor) -> bool:
    """Whether a loss was seen to take these very labels, and all of them."""
    return _root(call.labels) is _root(labels) and call.labels.numel() == labels.numel()


def shifts(calls: Sequence[ClassLoss], labels: Tensor) -> bool:
    """Whether these calls are one loss that scores each position against the label of the next."""
    if len(calls) != 1 or takes_as_given(calls[0], labels):
        return False
    taken, ignored = calls[0].labels.flatten(), calls[0].ignore_index
    if len(taken) == labels.numel():
        return bool(((taken != labels.flatten()) & (taken != ignored)).any())
    return len(taken) == labels[:, 1:].numel() and torch.equal(taken, labels[:, 1:].flatten())


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
