"""A straight-line record of tensor operations."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import torch
from torch import Tensor

from ..trees import leaves


class UnstackableError(Exception):
    """The job needs the ordinary loop. The message says why."""


@dataclass(frozen=True)
class Value:
    """A tensor in a graph: a window on a numbered storage. Views share their storage's number."""

    storage: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def transposed(self) -> Self:
        return replace(self, shape=_swap_last(self.shape), stride=_swap_last(self.stride))

    def has_strides(self, stride: tuple[int, ...]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.stride, stride, strict=True))

    def contiguous_stride(self) -> tuple[int, ...]:
        return tuple(prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    def is_contiguous(self) -> bool:
        return self.has_strides(self.contiguous_stride())


class Code(str):
    """An argument that is already source code."""


@dataclass
class Call:
    """One operation. `member` is the cohort member whose generator a random operation draws from."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value | None]
    writes: list[Value] = field(default_factory=list)
    member: int | None = None

    def __post_init__(self) -> None:
        self.reads: list[Value] = [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]
        sources = {value.storage for value in self.reads}
        self.creates = [value for value in self.outputs if value and value.storage not in sources]
        self.is_view = not self.writes and not self.creates and any(self.outputs)


@dataclass
class Graph:
    inputs: list[Value]
    calls: list[Call]
    outputs: list[Value]
    constants: dict[Value, Tensor]

    def last_writes(self) -> dict[int, int]:
        """For each storage changed in place, the position of the last call that changes it."""
        return {value.storage: position for position, call in enumerate(self.calls) for value in call.writes}


def _swap_last(items: tuple[int, ...]) -> tuple[int, ...]:
    return (*items[:-2], items[-1], items[-2])
