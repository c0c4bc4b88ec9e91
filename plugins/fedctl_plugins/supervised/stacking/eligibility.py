"""Refuses the modules whose turns begin with code of their own, which the stacked step would not run."""

from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from fedctl import Layout

from .graph import UnstackableError

# A `train` that uses no other words can choose layers' modes, but can read no weight and draw no random number.
_MODE_WORDS = {"train", "eval", "training", "modules", "children", "parameters", "requires_grad", "requires_grad_"}
_MODE_WORDS |= {"super", "isinstance", "named_modules", "named_children", "startswith", "endswith"}
_MODE_WORDS |= {"torch", "nn", "batchnorm", "_BatchNorm"}
_CHOOSES_KERNELS_ONLY = ("transformers.modeling_utils", "PreTrainedModel.train")


def check_module(module: nn.Module) -> None:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise UnstackableError("the state of a TorchScript module cannot be watched")
    if why := Layout.own_loading(module):
        raise UnstackableError(why)
    for name, layer in module.named_modules():
        if not all(_only_sets_modes(method, layer) for method in _own_train_methods(layer)):
            raise UnstackableError(f"the `train` of {name or 'the model'} may do more than choose layers' modes")


def _own_train_methods(layer: nn.Module) -> Iterator[Any]:
    owners = [layer, *(kind for kind in type(layer).__mro__ if kind is not nn.Module)]
    return (vars(owner)["train"] for owner in owners if "train" in vars(owner))


def _only_sets_modes(method: Any, layer: nn.Module) -> bool:
    """Judged by the names in its code, since a method that acts only on its first call cannot be tried again."""
    code = getattr(method, "__code__", None)
    if code is None or not set(code.co_freevars) <= {"__class__"}:
        return False
    if (method.__module__, method.__qualname__) == _CHOOSES_KERNELS_ONLY:
        return True
    layers = {name for part in layer.modules() for name in part._modules}
    flags = {name for name, value in vars(layer).items() if isinstance(value, bool)}
    unexplained = set(_names_in(code)) - _MODE_WORDS - layers - flags
    return all(_is_layer_class(method.__globals__.get(name) or getattr(nn, name, None)) for name in unexplained)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_layer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)
