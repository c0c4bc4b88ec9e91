"""The loss and the accuracy of a model on a batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedctl import Problem, SpecError

from .broadcasting import BroadcastGuard, may_broadcast
from .counting import ClassLoss, LossWatch, count_labels
from .inputs import TARGET_KEYS, Signature
from .losses import BinaryCrossEntropy, CrossEntropy, NegativeLogLikelihood, fault_of
from .outputs import named_part, only_prediction, scored_part, split_output
from .tokens import Alignment, alignment_of, has_token_labels, shifts, takes_as_given

Loss = Callable[[Any, Any], Tensor]

_IGNORED = -100  # PyTorch's default `ignore_index`
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY_LOSSES = (nn.BCEWithLogitsLoss, nn.BCELoss)
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, *_BINARY_LOSSES)
_STANDARD_LOSSES = (*_CLASS_LOSSES, *_ELEMENTWISE_LOSSES, CrossEntropy, NegativeLogLikelihood, BinaryCrossEntropy)


class Outcome(NamedTuple):
    """`count` is what the loss is the mean of, or None for the batch's examples."""

    loss: Tensor
    prediction: Any
    target: Any
    count: Tensor | float | None = None  # type: ignore[assignment]
    class_losses: Sequence[ClassLoss] = ()
    is_models_own: bool = False


class Objective:
    """The loss of a module on a batch. `loss=None` means the model's own, or else one that suits the targets.

    With `guesses`, it reads a model's output as the first edition of jobs did, so that their runs can go on.
    """

    def __init__(self, loss: Loss | None, autocast: bool, output: int | str | None = None) -> None:
        self.loss = loss
        self.autocast = autocast
        self.guesses = False
        self.is_standard = loss is None or type(loss) in _STANDARD_LOSSES
        self._output = output
        self._device = torch.device("cpu")
        self._is_users = loss is not None and not isinstance(loss, _STANDARD_LOSSES)
        self._ignore_index: int = getattr(loss, "ignore_index", _IGNORED)
        self._reduction = getattr(loss, "reduction", None) or getattr(loss, "keywords", {}).get("reduction", "mean")
        self._signatures: dict[type, Signature] = {}
        self._alignment: Alignment | None = None  # by the first batch that tells, since a recorded step cannot
        self._has_checked_targets = False
        self._fault_of_loss = fault_of(loss) if isinstance(loss, nn.Module) else None

    def __call__(self, module: nn.Module, batch: Any, device: torch.device) -> Outcome:
        if not self.autocast:
            return self._score(module, batch)
        with torch.autocast(device.type, torch.bfloat16):
            return self._score(module, batch)

    def move_to(self, device: torch.device) -> None:
        if device != self._device and isinstance(self.loss, nn.Module):
            self.loss.to(device)
            self._device = device

    def check_loss(self) -> None:
        """Refuse a loss that would train, or report, something other than it seems to."""
        if self._fault_of_loss and not self.guesses:
            raise _bad_loss(self._fault_of_loss)

    def mean(self, outcome: Outcome, examples: int) -> tuple[Tensor, Tensor | float]:
        """A batch's loss as a mean, and how many things it is the mean of."""
        loss = outcome.loss.detach()
        if self._reduction == "sum" and not outcome.is_models_own:
            return loss / examples, examples
        if outcome.count is not None:
            return loss, outcome.count
        if (outcome.is_models_own or self._is_users) and has_token_labels(outcome.target):
            return loss, examples * (outcome.target != _IGNORED).any()  # it may have stepped round an empty batch
        return loss, examples

    def accuracy(self, outcome: Outcome) -> tuple[int, int] | None:
        """The numbers of right answers and of answers, or None if this is not classification.

        Raises AmbiguousOutputError if the loss needed no single prediction, and there are several.
        """
        prediction, target = outcome.prediction, outcome.target
        if prediction is None or not isinstance(target, Tensor):
            return None
        is_binary = isinstance(self.loss, _BINARY_LOSSES)
        if not is_binary and (isinstance(self.loss, _ELEMENTWISE_LOSSES) or target.is_floating_point()):
            return None
        if not isinstance(prediction, Tensor):
            taken = [call.scores for call in outcome.class_losses]
            prediction = self._single(scored_part(prediction, taken), target)
        if is_binary:
            if not self.guesses:
                _check_yes_or_no(target)
            threshold = 0.5 if isinstance(self.loss, nn.BCELoss) else 0.0
            is_right = (prediction > threshold) == (target > 0.5).reshape_as(prediction)
            return int((is_right & ~prediction.isnan()).sum()), target.numel()
        if self._is_users and not outcome.is_models_own and len(outcome.class_losses) == 1:
            scores, labels, ignored, _ = outcome.class_losses[0]
            if scores.dim() > 1 and scores.shape != prediction.shape:  # it may have shifted them, or picked some
                return _count_right(scores, labels, labels != ignored)
        return self._class_accuracy(outcome, prediction, target)

    def _class_accuracy(self, outcome: Outcome, prediction: Tensor, target: Tensor) -> tuple[int, int] | None:
        calls = outcome.class_losses
        if _is_ambiguous(prediction, target):
            return None
        if outcome.is_models_own and prediction.dim() != 2:
            return None  # a language model shifts its labels, which only it knows
        is_unseen = self._is_users and not calls and not self.guesses
        if is_unseen and self._alignment is Alignment.SAME:
            return None  # so may a loss that is written out
        scores, labels = _as_classes(prediction, target)
        if scores.dim() < 2 or scores.shape[1] < 2 or scores[:, 0].shape != labels.shape:
            return None
        counted = labels != (calls[0].ignore_index if calls else self._ignore_index)
        if outcome.is_models_own or not self.is_standard:  # it may leave out labels that are no class by itself
            is_beyond = counted & (labels >= scores.shape[1])
            if is_unseen and target.dim() == 1 and is_beyond.any():
                return None  # the outputs are no scores of these classes, as with an ordinal loss
            counted &= (labels >= 0) & ~is_beyond
        return _count_right(scores, labels, counted)

    def _score(self, module: nn.Module, batch: Any) -> Outcome:
        signature = self._signatures.get(type(module)) or self._signatures.setdefault(type(module), Signature(module))
        args, kwargs, target, sees_everything = signature.arrange(batch)
        args = tuple(map(signature.cast, args))
        if self._alignment is None and not self.guesses and has_token_labels(target):
            self._alignment = alignment_of(args, kwargs, target)
        if self._alignment is Alignment.SAME and signature.takes_labels and not sees_everything:
            kwargs["labels"], sees_everything = target, True  # or a language model would learn to copy its input
        calls: Sequence[ClassLoss] = ()
        count = None
        if sees_everything:
            with LossWatch(has_token_labels(target)) as watch:
                output = module(*args, **kwargs)
            calls, count = watch.class_losses, watch.count
        else:
            output = module(*args, **kwargs)
        own_loss, prediction = self._split(output, sees_everything, calls, module.training)
        if own_loss is not None and (self.loss is None or prediction is None or target is None):
            if self.loss is not None and not self.guesses:
                lack = "the batch has no target" if target is None else "the model returns no prediction"
                raise _bad_loss(f"has nothing to compare, since {lack}: leave it out to use the model's own loss")
            if self._alignment is Alignment.NEXT and shifts(calls, target):
                raise _bad_loss(
                    "is the model's own, which shifts the labels, but they are the next tokens already: "
                    "give the tokens themselves as labels, or set the loss to cross_entropy"
                )
            return Outcome(_scalar(own_loss), prediction, target, count, calls, is_models_own=True)
        if target is None:
            raise ValueError(
                "the batch has no target and the model returned no loss: make each example (input, target), "
                f"or a dict with one of the keys {', '.join(TARGET_KEYS)}"
            )
        may_shift_labels = own_loss is not None and has_token_labels(target) and not self.guesses
        may_shift_labels &= self._alignment is not Alignment.NEXT
        if self._is_users:
            outcome = self._watched(prediction, target)
            takes_unshifted = any(takes_as_given(call, target) for call in outcome.class_losses)
            if may_shift_labels and takes_unshifted and shifts(calls, target):
                raise _bad_loss(
                    "scores each token against its own label, but the model's own loss scores it against the next: "
                    "shift the labels in your loss, or use cross_entropy, which follows the model"
                )
            return outcome
        prediction = self._single(prediction, target)
        if target.is_floating_point() or isinstance(self.loss, _ELEMENTWISE_LOSSES):
            return self._compare_values(prediction, target)
        if may_shift_labels and prediction.dim() > 2 and (paired := self._as_the_model_pairs(prediction, calls)):
            return self._compare_classes(*paired)
        _check_class_scores(prediction, target)
        return self._compare_classes(*_as_classes(prediction, target))

    def _split(
        self, output: Any, sees_everything: bool, calls: Sequence[ClassLoss], is_training: bool
    ) -> tuple[Tensor | None, Any]:
        known_losses = () if self.guesses else [call.result for call in calls]
        own_loss, rest = split_output(output, sees_everything, known_losses)
        is_lone = isinstance(output, Tensor) and not is_training  # auxiliary heads are for training alone
        if self._output is not None and not is_lone:
            return own_loss, named_part(output, self._output)
        if self.guesses and own_loss is not None and isinstance(output, list | tuple) and len(output) > 2:
            return own_loss, output[1]
        return own_loss, rest

    def _single(self, prediction: Any, target: Tensor) -> Tensor:
        if self.guesses and isinstance(prediction, list | tuple):
            prediction = prediction[0]
        if isinstance(prediction, Tensor):
            return prediction
        may_be_classes = not target.is_floating_point() and not isinstance(self.loss, _ELEMENTWISE_LOSSES)
        return only_prediction(prediction, target, may_be_classes)

    def _as_the_model_pairs(self, prediction: Tensor, calls: Sequence[ClassLoss]) -> tuple[Tensor, Tensor] | None:
        """The scores and labels of the model's own loss. A language model scores each token against the next one."""
        if len(calls) == 1:
            scores, labels, ignored, _ = calls[0]
            return scores, labels.masked_fill(labels == ignored, self._ignore_index)
        if prediction.dim() == 3:
            raise _bad_loss(
                "would replace the model's own, which may shift the labels as a language model does: "
                "leave it out, or give a function of (logits, labels) that pairs them"
            )
        return None

    def _compare_classes(self, scores: Tensor, labels: Tensor) -> Outcome:
        try:
            if not self.is_standard or getattr(self.loss, "weight", None) is not None:
                return self._watched(scores, labels)
            loss = (self.loss or F.cross_entropy)(scores, labels)
        except IndexError as error:
            raise IndexError(f"{error} The model scores {scores.shape[1]} classes, numbered from 0.") from None
        count = _labels_in_mean(loss, labels, self._ignore_index) if self._reduction == "mean" else None
        return Outcome(_scalar(loss), scores, labels, count)

    def _compare_values(self, prediction: Tensor, target: Tensor) -> Outcome:
        if not self._has_checked_targets and isinstance(self.loss, _BINARY_LOSSES) and not self.guesses:
            _check_yes_or_no(target)  # once, since a recorded step cannot look at values; evaluation checks all
            self._has_checked_targets = True
        values = target
        if target.shape != prediction.shape:
            # PyTorch would broadcast (batch, 1) against (batch,), and quietly train on nonsense.
            if target.squeeze().shape != prediction.squeeze().shape:
                raise ValueError(f"predictions have shape {tuple(prediction.shape)}, targets {tuple(target.shape)}")
            values = target.reshape(prediction.shape)
        loss = (self.loss or F.mse_loss)(prediction, values.to(torch.float32 if self.autocast else prediction.dtype))
        return Outcome(_scalar(loss), prediction, target)

    def _watched(self, prediction: Any, target: Any) -> Outcome:
        assert self.loss is not None
        with LossWatch(has_token_labels(target)) as watch, self._guard(prediction, target):
            loss = self.loss(prediction, target)
        return Outcome(_scalar(loss), prediction, target, watch.count, watch.class_losses)

    def _guard(self, prediction: Any, target: Any) -> AbstractContextManager[Any]:
        return BroadcastGuard(target) if may_broadcast(prediction, target) and not self.guesses else nullcontext()


def _bad_loss(message: str) -> SpecError:
    return SpecError([Problem("trainer.loss", message)])


def _labels_in_mean(loss: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """How many labels a class loss is the mean of. Autograd has often kept that, which saves counting again."""
    kept: Tensor | None = getattr(loss.grad_fn, "_saved_total_weight", None)
    if kept is None or kept.itemsize < 4:  # half precision has rounded it
        return count_labels(labels, ignore_index)
    return kept


def _check_yes_or_no(target: Tensor) -> None:
    if bool(((target < 0) | (target > 1)).any()):
        raise _bad_loss("is for targets from 0 to 1, but the data has others: recode them, or use another loss")


def _count_right(scores: Tensor, labels: Tensor, counted: Tensor) -> tuple[int, int]:
    """The numbers of right answers and of answers. A row that holds NaN is wrong."""
    highest, answers = scores.max(1)
    return int(((answers == labels) & counted & ~highest.isnan()).sum()), int(counted.sum())


def _check_class_scores(scores: Tensor, target: Tensor) -> None:
    if scores.shape[1:] == (1,):
        raise ValueError("the model gives one score for each example: set the loss to bce_with_logits or mse")
    if _is_ambiguous(scores, target):
        raise ValueError(
            f"either of the last two dimensions of the scores {tuple(scores.shape)} could be the classes: "
            "if it is the last, return scores.transpose(1, 2), and otherwise give a loss of your own"
        )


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
