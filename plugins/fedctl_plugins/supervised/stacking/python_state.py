"""Takes a fingerprint of the Python state that a model's code can reach, to see whether a step changes it."""

import functools
import itertools
import logging
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .streams import python_generator_states

_MAX_DEPTH = 24
_MAX_ITEMS = 1000
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
# What these give differs from call to call, but they leave no state to compare.
_UNREPEATABLE = {"urandom", "SystemRandom", "secrets", "uuid4", "default_rng", "perf_counter", "datetime"}


class Fingerprint:
    """Follows attributes, containers, closures and the globals that code names. Two are equal if nothing changed."""

    def __init__(self, **roots: Any) -> None:
        self.unrepeatable: set[str] = set()
        self._seen: dict[int, Any] = {}
        python_state, numpy_state = python_generator_states()
        self._facts: dict[str, Any] = {
            "Python's random generator": python_state,
            "NumPy's random generator": (numpy_state[1].tobytes(), *numpy_state[2:]),
        }
        for name, root in roots.items():
            self._visit(name, root, 0)

    def first_change(self, later: "Fingerprint") -> str | None:
        paths = {**self._facts, **later._facts}
        return next((path for path in paths if self._facts.get(path) != later._facts.get(path)), None)

    def _visit(self, path: str, item: Any, depth: int) -> None:
        if item is None or isinstance(item, bool | int | float | str | bytes | np.generic | itertools.count):
            self._facts[path] = repr(item)
            return
        self._facts[path] = id(item)
        if id(item) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen[id(item)] = item
        self._facts[path] = (id(item), _contents(item))
        for name, child in self._children(item):
            self._visit(f"{path}{name}", child, depth + 1)

    def _children(self, item: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(item, Tensor | ModuleType | logging.Logger):
            return
        if isinstance(item, dict):
            yield from ((f"[{key!r}]", child) for key, child in itertools.islice(item.items(), _MAX_ITEMS))
        elif isinstance(item, list | tuple | deque):
            yield from ((f"[{index}]", child) for index, child in enumerate(itertools.islice(item, _MAX_ITEMS)))
        elif isinstance(item, FunctionType):
            yield from self._reached_by(item)
        elif isinstance(item, functools.partial):
            yield from ((".func", item.func), (".args", item.args), (".keywords", item.keywords))
        elif isinstance(item, MethodType | staticmethod | classmethod):
            yield from ((".__func__", item.__func__), (".__self__", getattr(item, "__self__", None)))
        elif isinstance(item, property):
            yield ".fget", item.fget
        elif isinstance(item, type):
            for owner in filter(_is_users, item.__mro__):
                own = {name: child for name, child in vars(owner).items() if name not in ("__init__", "__dict__")}
                yield from ((f"({owner.__name__}).{name}", child) for name, child in own.items())
        else:
            yield from ((f".{name}", child) for name, child in getattr(item, "__dict__", {}).items())
            slots = getattr(type(item), "__slots__", ())
            yield from ((f".{name}", getattr(item, name, None)) for name in slots)
            yield ".__class__", type(item)
            if hasattr(item, "__self__"):
                yield ".__self__", item.__self__

    def _reached_by(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield from ((f".{name}", child) for name, child in vars(function).items())
        if not _is_users(function):
            return
        code = function.__code__
        yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield f" -> {name}", cell.cell_contents
            except ValueError:
                yield f" -> {name}", None
        names = sorted(set(_names(code)))
        if function.__name__ == "forward":
            self.unrepeatable.update(_UNREPEATABLE.intersection(names))
        for name in names:
            child = function.__globals__.get(name)
            yield f" -> {name}", child
            if function.__name__ == "forward" and (child is time or child is time.time):
                self.unrepeatable.add(name)
            if isinstance(child, ModuleType) and child.__name__.partition(".")[0] not in _LIBRARIES:
                yield from ((f" -> {name}.{key}", vars(child)[key]) for key in names if key in vars(child))


def _is_users(item: type | FunctionType) -> bool:
    return (item.__module__ or "").partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(item: Any) -> Any:
    """The state that an object keeps outside its attributes."""
    if isinstance(item, np.ndarray):
        return item.tobytes() if item.size <= _MAX_ITEMS**2 else None
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return hash(item.get_state()[1].tobytes()), item.get_state()[2:]  # type: ignore[index]
    if isinstance(item, torch.Generator):
        return None if item is torch.default_generator else item.get_state().numpy().tobytes()
    if isinstance(item, random.SystemRandom | Iterator):
        return object()  # unreadable, so it counts as changed
    if isinstance(item, random.Random):
        return item.getstate()
    return len(item) if isinstance(item, dict | list | set | deque) else None
