"""Which part of a model's output is its loss, and which is its prediction."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from fedctl import Problem, SpecError


class AmbiguousOutputError(SpecError):
    """A model returned several things, and nothing says which of them is its prediction."""


def split_output(output: Any, was_given_target: bool, known_losses: Collection[Tensor]) -> tuple[Tensor | None, Any]:
    """A model's own loss, if any, and the rest of its output. `known_losses` came from PyTorch's class losses."""
    if isinstance(output, Tensor):
        return (output, None) if was_given_target and output.dim() == 0 else (None, output)
    if isinstance(output, Mapping):
        has_only_loss = list(output) == ["loss"]
        return output.get("loss"), None if has_only_loss else output.get("logits", output)
    if hasattr(output, "loss") or hasattr(output, "logits"):
        return getattr(output, "loss", None), getattr(output, "logits", output)
    if was_given_target and isinstance(output, list | tuple):
        for position, part in enumerate(output):
            if _is_scalar(part) and (position == 0 or any(part is loss for loss in known_losses)):
                rest = {place: other for place, other in enumerate(output) if place != position}
                return part, rest if len(rest) > 1 else next(iter(rest.values()), None)
    return None, output


def named_part(output: Any, name: int | str) -> Any:
    """The part of an output that the trainer's `output` option names."""
    parts = _parts(output)
    if name in parts:
        return parts[name]
    if isinstance(name, str) and not isinstance(output, Tensor | Mapping) and hasattr(output, name):
        return getattr(output, name)
    if isinstance(name, int) and isinstance(output, list | tuple) and -len(output) <= name < 0:
        return output[name]
    raise SpecError([Problem("trainer.output", f"is {name!r}, but the model returns {_describe(output)}")])


def only_prediction(output: Any, target: Tensor, may_be_classes: bool) -> Tensor:
    """The one tensor in an output that can be compared with the target."""
    if isinstance(output, Tensor):
        return output
    tensors = [part for key, part in _parts(output).items() if isinstance(part, Tensor) and key != "loss"]
    if len(tensors) == 1:
        return tensors[0]
    # A lone number may be a loss that the model expects to be trained on.
    rivals = [part for part in tensors if part.is_floating_point()]
    rivals = [part for part in rivals if part.dim() == 0 or _fits(part, target, may_be_classes)]
    if len(rivals) == 1 and rivals[0].dim():
        return rivals[0]
    message = (
        f"must say which is the prediction, since the model returns {_describe(output)}. "
        "Or have the model return a dict, with the prediction under 'logits' and any loss of its own under 'loss'"
    )
    raise AmbiguousOutputError([Problem("trainer.output", message)])


def scored_part(output: Any, scores: Collection[Tensor]) -> Any:
    """The part of an output that a loss was seen to take as its class scores, or else the whole output."""
    taken = [part for part in _parts(output).values() if any(part is each or part is each._base for each in scores)]
    tensors = [part for part in taken if part is not None]
    return tensors[0] if len(tensors) == 1 else output


def _fits(prediction: Tensor, target: Tensor, may_be_classes: bool) -> bool:
    shape, wanted = prediction.shape, target.shape
    if _squeezed(shape) == _squeezed(wanted):
        return True
    without_classes = (_squeezed(shape[:-1]), _squeezed(shape[:1] + shape[2:]))
    return may_be_classes and len(shape) > 1 and _squeezed(wanted) in without_classes


def _squeezed(shape: Collection[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _parts(output: Any) -> dict[Any, Any]:
    if isinstance(output, list | tuple):
        return dict(enumerate(output))
    if isinstance(output, Mapping):
        return dict(output)
    return {} if isinstance(output, Tensor) else dict(getattr(output, "__dict__", {}))


def _describe(output: Any) -> str:
    def kind(part: Any) -> str:
        return f"a tensor of shape {tuple(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"

    return ", ".join(f"{kind(part)} as {key!r}" for key, part in _parts(output).items()) or kind(output)
