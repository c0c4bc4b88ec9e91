"""Makes a dataset that has random generators of its own draw as if it used the global ones.

The engine seeds the global generators for each task. A dataset's own would instead go on from wherever the worker's
last client left them, so that results would depend on the number of workers, and on resumes.
"""

import contextlib
import dis
import gc
import random
import site
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedctl.hoststate import borrowed_generators

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_GLOBAL_GENERATORS = (torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
_PLAIN_VALUES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
_CONTAINERS = (list, tuple, deque, dict)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_FIRST_ITEMS = 32  # a container with no generator among these is taken for data
_MAX_DEPTH = 40


def with_seeded_generators(dataset: Any) -> Any:
    """The dataset itself, or a stand-in for it if it has generators of its own."""
    if type(dataset) in (TensorDataset, list):  # reading these runs nobody's code
        return dataset
    with borrowed_generators(), contextlib.suppress(Exception):  # training reports a row that cannot be read
        dataset[0]  # some make their generator when they are first read
    generators = list(_generators_in(dataset, {id(each): each for each in _GLOBAL_GENERATORS}, depth=0))
    return _SeededDataset(dataset, generators) if generators else dataset


class _SeededDataset:
    """Seeds a dataset's generators from torch's global one before each read. In all else it is that dataset."""

    def __init__(self, dataset: Any, generators: list[Any]) -> None:
        vars(self).update(_seeded_dataset=dataset, _seeded_generators=generators)

    def __getitem__(self, index: Any) -> Any:
        self._seed_generators()
        return self._seeded_dataset[index]

    def __getitems__(self, indices: list[int]) -> Any:
        if fetch_batch := getattr(self._seeded_dataset, "__getitems__", None):
            self._seed_generators()
            return fetch_batch(indices)
        return [self[index] for index in indices]

    def _seed_generators(self) -> None:
        seeds = torch.randint(2**32, [len(self._seeded_generators)], device="cpu").tolist()
        for generator, seed in zip(self._seeded_generators, seeds, strict=True):
            _seed(generator, seed)

    def __len__(self) -> int:
        return len(self._seeded_dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._seeded_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._seeded_dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for a trainer's isinstance
        return type(self._seeded_dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a DataLoader's processes, in which the generators are found anew."""
        return with_seeded_generators, (self._seeded_dataset,)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        _seed(generator.bit_generator, seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.seed(seed)


def _generators_in(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    """The generators that a value can reach. It runs none of the value's own code, not even a property."""
    kind = type(value)
    if issubclass(kind, _PLAIN_VALUES) or id(value) in seen or depth > _MAX_DEPTH:
        return
    seen[id(value)] = value  # which keeps its id from being used again
    if issubclass(kind, _GENERATORS):
        yield value
        return
    if container := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        items = iter(dict.values(value)) if container is dict else container.__iter__(value)
        first = [found for item in islice(items, _FIRST_ITEMS) for found in _generators_in(item, seen, depth + 1)]
        yield from first
        for item in items if first else ():
            yield from _generators_in(item, seen, depth + 1)
    for part in _parts_of(value):
        yield from _generators_in(part, seen, depth + 1)


def _parts_of(value: Any) -> list[Any]:
    """What a function, class or object refers to."""
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals_used_by(value)]
    if issubclass(kind, type):
        # What only the constructor draws from has done its work.
        own_classes = (each for each in value.__mro__ if not _is_standard(each.__module__))
        return [part for each in own_classes for name, part in vars(each).items() if name != "__init__"]
    if issubclass(kind, ModuleType) or kind in _CONTAINERS or kind.__module__ == "logging":  # a logger leads to all
        return []
    attributes = []
    with contextlib.suppress(AttributeError):
        attributes = list(object.__getattribute__(value, "__dict__").values())
    if issubclass(kind, (*_CONTAINERS, set, frozenset)):
        return [kind, *attributes]
    return [kind, *attributes, *gc.get_referents(value)]  # also slots, and what a cell, method or partial holds


def _globals_used_by(function: FunctionType) -> list[Any]:
    """An installed library's globals are left alone: its generators also make such things as names of files."""
    if _is_library(function.__globals__):
        return []
    steps = [step for code in _codes_in(function.__code__) for step in dis.get_instructions(code)]
    names = [step.argval for step in steps if step.opname == "LOAD_ATTR"]
    used = [function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    for part in used:  # it grows, for `package.module.rng`
        if type(part) is ModuleType and not _is_library(vars(part)):
            attributes = (vars(part).get(name) for name in names)
            used += [attribute for attribute in attributes if not any(attribute is other for other in used)]
    return used


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _is_library(namespace: dict[str, Any]) -> bool:
    return _is_standard(namespace.get("__name__")) or str(namespace.get("__file__")).startswith(_INSTALLED)


def _is_standard(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy", "fedctl")
