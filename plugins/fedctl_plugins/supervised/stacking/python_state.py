"""Finds out whether a training step changes Python state, which a recording of it would leave frozen."""

import functools
import gc
import itertools
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graph import UnstackableError
from .streams import python_generator_states

_MAX_DEPTH = 32
_MAX_ITEMS = 1000
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}
_LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class StateWatch:
    """Watches the generators, all that the `roots` refer to, and the globals and closures of the code that runs."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._ran: dict[CodeType, dict[str, Any]] = {}
        self._unrepeatable: str | None = None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        ran = dict(self._ran)
        before = _Fingerprint(self._roots, ran).facts
        yield
        after = _Fingerprint(self._roots, ran).facts
        if change := next((path for path in before | after if before.get(path) != after.get(path)), None):
            raise UnstackableError(f"a training step changes Python state: {change}")

    @contextmanager
    def following_code(self) -> Iterator[None]:
        """Learn which functions run, for later uses of `unchanged`."""
        profiler: Any = sys.getprofile()
        collecting = gc.isenabled()
        gc.disable()  # a collection runs other people's callbacks and finalisers, which are no part of the step
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if collecting:
                gc.enable()
            if hasattr(profiler, "enable"):
                profiler.enable()
        if self._unrepeatable:
            raise UnstackableError(f"a training step calls {self._unrepeatable}()")

    def _notice(self, frame: FrameType, event: str, callee: Any) -> None:
        is_users = _is_users(frame.f_globals.get("__name__"))
        if event == "call" and is_users:
            self._ran[frame.f_code] = frame.f_globals
        elif event == "c_call":
            # The clock and the system's entropy differ from call to call, but leave no state to compare.
            is_clock = callee.__module__ == "time" or callee.__qualname__ == "datetime.now"
            if callee.__name__ == "urandom" or (is_clock and is_users):
                self._unrepeatable = callee.__name__


class _Fingerprint:
    """It runs none of the code of what it inspects: a lazy mapping or module would load all that it stands for."""

    def __init__(self, roots: Mapping[str, Any], ran: Mapping[CodeType, dict[str, Any]]) -> None:
        self._ran = ran
        self._seen: dict[int, Any] = {}
        python_state, numpy_state = python_generator_states()
        self.facts: dict[str, Any] = {
            "Python's random generator": python_state,
            "NumPy's random generator": numpy_state,
        }
        for name, root in roots.items():
            self._visit(name, root, 0)
        for code, namespace in ran.items():
            for name in namespace.keys() & code.co_names:
                path, item = f"{namespace.get('__name__')}.{name}", namespace[name]
                self._visit(path, item, 0)
                if _is(item, ModuleType) and _is_users((members := _attributes(item)).get("__name__")):
                    for key in members.keys() & code.co_names:
                        self._visit(f"{path}.{key}", members[key], 0)

    def _visit(self, path: str, item: Any, depth: int) -> None:
        if item is None or _is(item, int, float, str, bytes, np.generic, itertools.count):
            self.facts[path] = repr(item)
            return
        self.facts.setdefault(path, id(item))
        if id(item) in self._seen or depth > _MAX_DEPTH or _is(item, Tensor, ModuleType, logging.Logger):
            return
        self._seen[id(item)] = item
        self.facts[path] = (id(item), _contents(item))
        for name, child in self._children(item):
            self._visit(path + name, child, depth + 1)

    def _children(self, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)
        if _is(item, type):
            for owner in item.__mro__:
                if _is_users(owner.__module__):
                    yield from ((f"({owner.__name__}).{name}", child) for name, child in vars(owner).items())
            return
        if _is(item, dict):
            yield from ((f"[{key!r}]", child) for key, child in itertools.islice(dict.items(item), _MAX_ITEMS))
        for base in (list, tuple, deque):
            if _is(item, base):
                yield from ((f"[{i}]", child) for i, child in zip(range(_MAX_ITEMS), base.__iter__(item), strict=False))
        yield from ((f".{name}", getattr(item, name)) for name in _LINKS.get(kind, ()))
        yield from ((f".{name}", child) for name, child in _attributes(item).items())
        if kind is FunctionType and item.__code__ in self._ran:
            yield from ((".__defaults__", item.__defaults__), (".__kwdefaults__", item.__kwdefaults__))
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                with suppress(ValueError):  # an empty cell
                    yield f" -> {name}", cell.cell_contents
        if _is_users(kind.__module__):
            yield ".__class__", kind
            for name, slot in vars(kind).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        yield f".{name}", slot.__get__(item)


def _is(item: Any, *kinds: type) -> bool:
    return issubclass(type(item), kinds)  # isinstance would ask a proxy for its __class__


def _is_users(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _attributes(item: Any) -> Mapping[str, Any]:
    try:
        return dict(object.__getattribute__(item, "__dict__"))
    except AttributeError:
        return {}


def _contents(item: Any) -> Any:
    """The state that an object keeps outside its attributes."""
    if _is(item, np.ndarray):
        return item.tobytes() if item.size <= _MAX_ITEMS**2 else None
    if _is(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if _is(item, np.random.RandomState):
        return item.get_state()[1].tobytes(), item.get_state()[2:]
    if _is(item, torch.Generator):
        return None if item is torch.default_generator else item.get_state().numpy().tobytes()
    if _is(item, random.SystemRandom, Iterator):
        return object()  # unreadable, so it counts as changed
    if _is(item, random.Random):
        return item.getstate()
    return len(item) if type(item) in (dict, list, set, deque) else None
