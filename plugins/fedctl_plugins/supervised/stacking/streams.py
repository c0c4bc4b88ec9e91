"""Random numbers for the members of a cohort: each gets what it would get if it trained alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import numpy as np
import torch


class Stream:
    """One member's copy of the process's generators."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generators = {name: torch.Generator(name) for name in {torch.device("cpu"), device}}
        self._python_states = python_generator_states()

    def capture(self) -> Self:
        """Continue from where the process's generators are now."""
        self._capture_torch()
        self._python_states = python_generator_states()
        return self

    def seeded(self, seed: int) -> Self:
        for generator in self._generators.values():
            generator.manual_seed(seed)
        return self

    def is_level_with(self, other: Self) -> bool:
        """Whether torch would draw the same numbers next from both."""
        pairs = ((generator, other._generators[device]) for device, generator in self._generators.items())
        return all(torch.equal(own.get_state(), theirs.get_state()) for own, theirs in pairs)

    def draw(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if _takes_generator(op) and args and isinstance(args[0], torch.Tensor):
            return op(*args, **{**kwargs, "generator": self._generators[args[0].device]})
        self.install_torch()
        result = op(*args, **kwargs)
        self._capture_torch()
        return result

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make this the source of all random numbers, for code that is not recorded."""
        self.install_torch()
        random.setstate(self._python_states[0])
        np.random.set_state(self._python_states[1])
        yield
        self.capture()

    def _capture_torch(self) -> None:
        for device, generator in self._generators.items():
            generator.set_state(_default_generator(device).get_state())

    def install_torch(self) -> None:
        for device, generator in self._generators.items():
            _default_generator(device).set_state(generator.get_state())


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator


def python_generator_states() -> tuple[Any, Any]:
    numpy_state: Any = np.random.get_state()
    kind, words, *rest = numpy_state
    return random.getstate(), (kind, words.tolist(), *rest)  # NumPy restores a list far faster than an array


@cache
def _takes_generator(op: Any) -> bool:
    return any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments)
