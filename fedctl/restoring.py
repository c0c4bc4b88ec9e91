"""Remembers all that a module holds, so that whatever a client does to it can be undone."""

import contextlib
import enum
import io
import logging
import operator
import random
import socket
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SEQUENCES = (list, deque)
_COLLECTIONS = (*_SEQUENCES, set, tuple, frozenset)
_PLAIN_CONTAINERS = (*_SEQUENCES, set, dict, OrderedDict)  # a subclass may load its contents when asked its length
# These belong to the process, and a freshly built module would get the very same ones.
_SHARED = (type, ModuleType, FunctionType, MethodType, enum.Enum, logging.Logger)
_COMPILERS = ("torch._", "torch.fx", "torch.jit")
# An object that holds one of these, such as a tracker's writer, is in step with something outside the module.
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_LARGE_TENSOR = 1 << 20
_UNSET = object()


class RestorePoint:
    """A module as it is now: its layers, hooks and tensors, and the containers and objects that they refer to.

    The values of the ``overwritten`` tensors are not kept, because the caller is going to load new ones.
    """

    def __init__(self, module: nn.Module, overwritten: Collection[Tensor] = ()) -> None:
        self._classes: list[tuple[nn.Module, type]] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._empty: list[Any] = []
        self._tensors: list[tuple[Tensor, Tensor, bool, set[int]]] = []
        self._steps: list[Callable[[], object]] = []
        self._overwritten = set(map(id, overwritten))
        for item in _reachable(module):
            self._remember(item)

    def restore(self) -> None:
        for layer, kind in self._classes:
            if type(layer) is not kind:  # a parametrization gives its layer a new class
                layer.__class__ = kind
        for table, saved in self._dicts:
            table.clear()
            table.update(saved)
        for container in filter(None, self._empty):
            container.clear()
        for tensor, data, requires_grad, own_hooks in self._tensors:
            if not tensor.is_leaf:  # it was updated in place from a tensor that needs gradients
                if tensor._is_view():
                    continue
                tensor.detach_()
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                _remove_hooks(tensor, but=own_hooks)
        for step in self._steps:
            step()

    def _remember(self, item: Any) -> None:
        if _is(item, nn.Module):
            self._classes.append((item, type(item)))
        if _is(item, Tensor):
            self._remember_tensor(item)
        elif _is(item, dict, set, *_SEQUENCES):
            self._remember_container(item)
        elif type(item) is np.ndarray and item.flags.writeable:
            self._steps.append(partial(np.copyto, item, item.copy()))
        elif _is(item, np.random.Generator):
            self._steps.append(partial(setattr, item.bit_generator, "state", item.bit_generator.state))
        elif _is(item, torch.Generator, np.random.RandomState) and not _is_global_generator(item):
            self._steps.append(partial(item.set_state, item.get_state()))
        elif type(item) is random.Random:
            self._steps.append(partial(item.setstate, item.getstate()))
        self._steps += [partial(_restore_slot, item, slot, value) for slot, value in _slots(item)]

    def _remember_container(self, container: Any) -> None:
        contents = _contents(container)
        if not contents and type(container) in _PLAIN_CONTAINERS:
            self._empty.append(container)
        elif type(container) is dict:
            self._dicts.append((container, container.copy()))
        else:
            self._steps.append(partial(_refill, container, contents))

    def _remember_tensor(self, tensor: Tensor) -> None:
        if not tensor.is_leaf or tensor.is_inference() or tensor.is_meta or nn.parameter.is_lazy(tensor):
            return
        own_hooks = {key for hooks in _hook_tables(tensor) for key in hooks}
        self._tensors.append((tensor, tensor.data, tensor.requires_grad, own_hooks))
        if id(tensor) not in self._overwritten and tensor.layout is torch.strided and 0 not in tensor.stride():
            self._steps.append(_value_keeper(tensor.data))


def _reachable(module: nn.Module) -> Iterable[Any]:
    """The module and all that it owns, each once. An object's attributes appear as its ``__dict__``."""
    found: dict[int, Any] = {}
    waiting: list[Any] = list(module.modules())
    while waiting:
        item = waiting.pop()
        if item is None or type(item) in (bool, int, float, str) or id(item) in found:
            continue
        attributes = _attributes(item)
        slot_values = [value for _, value in _slots(item)]
        if _is(item, nn.Module) or _is_owned(item, [*(attributes or {}).values(), *slot_values]):
            found[id(item)] = item
            waiting += [attributes, *slot_values, *_contents(item)]
    return found.values()


def _is_owned(item: Any, attributes: list[Any]) -> bool:
    if _is(item, *_SHARED, *_RESOURCES) or str(type(item).__module__).startswith(_COMPILERS):
        return _is(item, torch.Generator)
    return not any(_is(value, *_RESOURCES) for value in attributes)


def _is(item: Any, *kinds: type) -> bool:
    return issubclass(type(item), kinds)  # isinstance would make a lazy proxy load what it stands for


def _is_global_generator(generator: Any) -> bool:
    """These are seeded for each task."""
    return generator is torch.default_generator or generator is np.random.mtrand._rand


def _attributes(item: Any) -> dict[str, Any] | None:
    if type(item) is OrderedDict:  # every layer has a dozen, and they have no attributes
        return None
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def _slots(item: Any) -> Iterator[tuple[Any, Any]]:
    """The attributes that a class with ``__slots__`` keeps outside ``__dict__``, with their values."""
    for kind in type(item).__mro__:
        if vars(kind).get("__slots__"):
            slots = (member for member in vars(kind).values() if type(member) is MemberDescriptorType)
            yield from ((slot, _slot_value(item, slot)) for slot in slots)


def _slot_value(item: Any, slot: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return _UNSET


def _restore_slot(item: Any, slot: Any, value: Any) -> None:
    if value is not _UNSET:
        slot.__set__(item, value)
    elif _slot_value(item, slot) is not _UNSET:
        slot.__delete__(item)


def _contents(item: Any) -> list[Any]:
    """What a container holds: for a dict, each key and then its value. It runs none of a subclass's code."""
    if _is(item, dict):
        pairs = OrderedDict.items(item) if _is(item, OrderedDict) else dict.items(item)  # hooks can be prepended
        return [part for pair in pairs for part in pair]
    kind: Any = next((kind for kind in _COLLECTIONS if _is(item, kind)), None)
    return [] if kind is None else list(kind.__iter__(item))


def _refill(container: Any, contents: list[Any]) -> None:
    present = _contents(container)
    if len(present) == len(contents) and all(map(operator.is_, present, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _hook_tables(tensor: Tensor) -> list[Any]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def _remove_hooks(tensor: Tensor, but: set[int]) -> None:
    for hooks in _hook_tables(tensor):
        for key in hooks.keys() - but:
            del hooks[key]


def _value_keeper(tensor: Tensor) -> Callable[[], None]:
    """A function that gives a tensor its present value again."""
    saved = None
    if tensor.nbytes >= _LARGE_TENSOR and tensor.is_cpu:  # some CUDA kernels write through a lazy clone
        with contextlib.suppress(RuntimeError):  # memory that is not torch's own
            saved = torch._lazy_clone(tensor)  # takes no memory until somebody writes to the tensor
    value = tensor.clone() if saved is None else saved

    def restore() -> None:
        is_unwritten = saved is not None and torch._C._is_cow_tensor(tensor)
        if not is_unwritten and not torch.equal(tensor, value):  # the memory may be a read-only file
            tensor.copy_(value)

    return restore
