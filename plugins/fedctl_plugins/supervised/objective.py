"""How a batch goes into a model, and how the model's answer is scored."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[Any, Any], Tensor]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SEQUENCES = (list, tuple)
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY_LOSSES = (nn.BCEWithLogitsLoss, nn.BCELoss)
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, *_BINARY_LOSSES)


class Outcome(NamedTuple):
    loss: Tensor
    prediction: Any
    target: Any
    is_models_own: bool


class Objective:
    """The loss of a module on a batch. `loss=None` means the model's own, or else one that suits the targets."""

    def __init__(self, loss: Loss | None, autocast: bool) -> None:
        self.autocast = autocast
        self.loss = loss
        self._sums = getattr(loss, "reduction", None) == "sum"
        self._signatures: dict[type, _Signature] = {}

    def __call__(self, module: nn.Module, batch: Any, device: torch.device) -> Outcome:
        if not self.autocast:
            return self._score(module, batch)
        with torch.autocast(device.type, torch.bfloat16):
            return self._score(module, batch)

    def move_to(self, device: torch.device) -> None:
        if device.type != "cpu" and isinstance(self.loss, nn.Module):
            self.loss.to(device)

    def weight(self, batch_size: int) -> int:
        """What a batch's loss is multiplied by to give the sum over its examples."""
        return 1 if self._sums else batch_size

    def accuracy(self, outcome: Outcome) -> tuple[int, int] | None:
        """The numbers of right answers and of answers, or None if this is not classification."""
        prediction, target = outcome.prediction, outcome.target
        if isinstance(prediction, _SEQUENCES):
            prediction = prediction[0]
        if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
            return None
        if isinstance(self.loss, _BINARY_LOSSES):
            threshold = 0.5 if isinstance(self.loss, nn.BCELoss) else 0.0
            return int(((prediction > threshold) == (target > 0.5).reshape_as(prediction)).sum()), target.numel()
        if isinstance(self.loss, _ELEMENTWISE_LOSSES) or target.is_floating_point():
            return None
        if _is_ambiguous(prediction, target):
            return None
        if outcome.is_models_own and prediction.dim() != 2:
            return None  # a language model shifts its labels, which only it knows
        prediction, target = _as_classes(prediction, target)
        if prediction.dim() < 2 or prediction.shape[1] < 2 or prediction[:, 0].shape != target.shape:
            return None
        counted = target != getattr(self.loss, "ignore_index", -100)
        return int((prediction.argmax(1) == target).sum()), int(counted.sum())

    def _score(self, module: nn.Module, batch: Any) -> Outcome:
        signature = self._signatures.get(type(module)) or self._signatures.setdefault(type(module), _Signature(module))
        args, kwargs, target, sees_everything = signature.arrange(batch)
        own_loss, prediction = _unpack(module(*map(signature.cast, args), **kwargs), sees_everything)
        if own_loss is not None and (self.loss is None or prediction is None or target is None):
            return Outcome(_scalar(own_loss), prediction, target, True)
        if target is None:
            raise ValueError(
                "the batch has no target and the model returned no loss: make each example (input, target), "
                f"or a dict with one of the keys {', '.join(TARGET_KEYS)}"
            )
        return Outcome(_scalar(self._compare(prediction, target)), prediction, target, False)

    def _compare(self, prediction: Any, target: Any) -> Tensor:
        loss = self.loss
        if loss is not None and not isinstance(loss, _CLASS_LOSSES + _ELEMENTWISE_LOSSES):
            return loss(prediction, target)
        if isinstance(prediction, _SEQUENCES):
            prediction = prediction[0]
        if not target.is_floating_point() and not isinstance(loss, _ELEMENTWISE_LOSSES):
            if prediction.shape[1:] == (1,):
                raise ValueError("the model gives one score for each example: set the loss to bce_with_logits or mse")
            if _is_ambiguous(prediction, target):
                raise ValueError(
                    f"either of the last two dimensions of the scores {tuple(prediction.shape)} could be the classes: "
                    "if it is the last, return scores.transpose(1, 2), and otherwise give a loss of your own"
                )
            scores, classes = _as_classes(prediction, target)
            try:
                return (loss or F.cross_entropy)(scores, classes)
            except IndexError as error:
                raise IndexError(f"{error} The model scores {scores.shape[1]} classes, numbered from 0.") from None
        if target.shape != prediction.shape:
            # PyTorch would broadcast (batch, 1) against (batch,), and quietly train on nonsense.
            if target.squeeze().shape != prediction.squeeze().shape:
                raise ValueError(f"predictions have shape {tuple(prediction.shape)}, targets {tuple(target.shape)}")
            target = target.reshape(prediction.shape)
        return (loss or F.mse_loss)(prediction, target.to(torch.float32 if self.autocast else prediction.dtype))


class _Signature:
    """Which parts of a batch a module's `forward` takes."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self._required = sum(p.default is p.empty and p.kind is not p.KEYWORD_ONLY for p in named)
        self._takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else None

    def cast(self, value: Any) -> Any:
        """A floating-point input in the module's precision, if it has just one."""
        differs = isinstance(value, Tensor) and value.dtype is not self._dtype and value.is_floating_point()
        return value.to(self._dtype) if differs and self._dtype else value

    def arrange(self, batch: Any) -> tuple[Any, dict[str, Any], Any, bool]:
        """Positional and keyword arguments, the target, and whether the model is given the target too."""
        if isinstance(batch, Tensor):
            return (batch,), {}, None, True
        if isinstance(batch, _SEQUENCES):
            target = batch[-1] if len(batch) > 1 else None
            if target is None or self._required == len(batch):
                return batch, {}, target, True
            if len(batch) == 2 and isinstance(batch[0], Mapping) and self._names.issuperset(batch[0]):
                return (), dict(batch[0]), target, False
            return batch[:-1], {}, target, False
        key = next((key for key in TARGET_KEYS if key in batch), None)
        target = None if key is None else batch[key]
        inputs = {name: value for name, value in batch.items() if name != key}
        if self._names.isdisjoint(inputs) and not self._takes_any_name:
            inputs = {name: value for name, value in inputs.items() if not isinstance(value, list)} or inputs  # ids
            if len(inputs) == 1:
                return self.arrange([*inputs.values(), target] if key else [*inputs.values()])
            return (batch,), {}, target, True
        if not self._takes_any_name:
            inputs = {name: value for name, value in inputs.items() if name in self._names}
        if key is not None:
            name = next((name for name in (key, *TARGET_KEYS) if name in self._names), None)
            if name is None and not self._takes_any_name:
                return (), inputs, target, False
            inputs[name or key] = target
        return (), inputs, target, True


def _unpack(output: Any, may_hold_loss: bool) -> tuple[Tensor | None, Any]:
    """A model's own loss, if any, and its prediction."""
    if isinstance(output, Tensor):
        return (output, None) if may_hold_loss and output.dim() == 0 else (None, output)
    if isinstance(output, Mapping):
        return output.get("loss"), output.get("logits", output)
    if hasattr(output, "loss") or hasattr(output, "logits"):
        return getattr(output, "loss", None), getattr(output, "logits", output)
    if may_hold_loss and isinstance(output, _SEQUENCES) and isinstance(output[0], Tensor) and output[0].dim() == 0:
        return output[0], output[1] if len(output) > 1 else None
    return None, output


def _is_ambiguous(scores: Tensor, target: Tensor) -> bool:
    """A sequence as long as there are classes. Scores that were transposed have their classes second."""
    return scores.ndim == 3 and target.ndim == 2 and scores.shape[1] == scores.shape[2] and scores.stride(1) != 1


def _as_classes(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Scores with their classes second, as PyTorch's losses want them, and int64 targets to match."""
    if scores.ndim == target.ndim == 2 and target.shape[1] == 1:
        target = target[:, 0]
    elif scores.ndim != 2 and scores.shape[:-1] == target.shape and scores.shape[2:] != target.shape[1:]:
        scores, target = scores.flatten(0, -2), target.flatten()
    return scores, target if target.dtype is torch.int64 else target.long()


def _scalar(loss: Tensor) -> Tensor:
    return loss if loss.dim() == 0 else loss.mean()
