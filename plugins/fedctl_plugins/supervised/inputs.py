"""How a batch goes into a model."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_SEQUENCES = (list, tuple)


class Signature:
    """Which parts of a batch a module's `forward` takes."""

    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in named}
        self.takes_labels = "labels" in self._names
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
