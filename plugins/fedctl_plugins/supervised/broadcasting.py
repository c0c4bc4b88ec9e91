"""Refuses a loss that compares every prediction with every target, because one is a column and the other a row."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedctl import Problem, SpecError

_DIFFERENCES = ("sub", "subtract", "mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss")
_CASTS = ("float", "double", "to", "type_as")


def may_broadcast(prediction: Any, target: Any) -> bool:
    """Whether one has the shape (batch, 1), and the other (batch,)."""
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor) and target.numel() > 1):
        return False
    return {tuple(prediction.shape), tuple(target.shape)} == {(target.numel(),), (target.numel(), 1)}


class BroadcastGuard(TorchFunctionMode):
    """While active, refuses to broadcast a difference between the target and a tensor that is being trained."""

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self._targets = [target]  # in each dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _DIFFERENCES and len(args) > 1:
            for other, target in (args[:2], args[1::-1]):
                if self._is_target(target) and may_broadcast(other, target) and other.requires_grad:
                    shapes = f"predictions of shape {tuple(other.shape)} and targets of shape {tuple(target.shape)}"
                    message = f"compares {shapes}, and so each with all: reshape one to match the other"
                    raise SpecError([Problem("trainer.loss", message)])
        result = func(*args, **(kwargs or {}))
        if name in _CASTS and self._is_target(args[0]):
            self._targets.append(result)
        return result

    def _is_target(self, value: Any) -> bool:
        return any(value is target for target in self._targets)
