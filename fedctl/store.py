"""The memory behind ``Params``: one block holding a few flat buffers, shared until somebody could write."""

import functools
import itertools
from typing import Protocol

import torch
from torch import Tensor

from fedctl.layout import Group

ALIGNMENT = 64
_versions = itertools.count()


class Block(Protocol):
    def tensor(self) -> Tensor:
        """The block as bytes. It stays valid for as long as any view of it lives."""


class Allocator(Protocol):
    def allocate(self, nbytes: int) -> Block: ...


class DeviceBlock:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.device = nbytes, device

    def tensor(self) -> Tensor:
        return torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)


class DeviceAllocator:
    """Ordinary torch memory on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> Block:
        return DeviceBlock(nbytes, self.device)


@functools.cache
def allocator_for(device: torch.device) -> DeviceAllocator:
    return DeviceAllocator(device)


@functools.lru_cache(maxsize=256)
def _extents(groups: tuple[Group, ...]) -> tuple[list[tuple[int, int, torch.dtype]], int]:
    """Each group's byte range and dtype, and the size of the whole."""
    extents, start = [], 0
    for _, dtype, size in groups:
        stop = start + size * dtype.itemsize
        extents.append((start, stop, dtype))
        start = -(-stop // ALIGNMENT) * ALIGNMENT
    return extents, max(start, ALIGNMENT)


class Store:
    """``owners`` holds the ids of the ``Params`` that share it. A ``borrowed`` store is another process's to write."""

    __slots__ = (
        "__weakref__", "_flats", "_lent", "_own_uses", "_storage", "allocator", "block", "borrowed", "groups", "owners",
        "unrounded", "version",
    )  # fmt: skip

    def __init__(
        self, groups: tuple[Group, ...], allocator: Allocator, block: Block | None = None, borrowed: bool = False
    ) -> None:
        self.groups, self.allocator, self.borrowed = groups, allocator, borrowed
        self.block = block or allocator.allocate(_extents(groups)[1])
        self.owners: set[int] = set()
        self.version = next(_versions)
        self._flats: list[Tensor] | None = None
        self._lent = False
        self.unrounded: tuple[Store, object] | None = None  # see Params._unrounded

    @property
    def flats(self) -> list[Tensor]:
        if self._flats is None:
            if torch.is_inference_mode_enabled():  # tensors made in that mode cannot be written outside it
                with torch.inference_mode(False):
                    return self.flats
            raw = self.block.tensor()
            flats = [raw[start:stop].view(dtype).detach() for start, stop, dtype in _extents(self.groups)[0]]
            self._storage = raw.untyped_storage()
            del raw
            self._own_uses = self._uses()
            self._flats = flats
        return self._flats

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)  # no public call tells whether views are alive

    @property
    def shared(self) -> bool:
        return self.borrowed or len(self.owners) > 1

    def lend(self) -> list[Tensor]:
        """The flats, for making views that somebody may write through."""
        self._lent, self.unrounded = True, None
        self.version = next(_versions)
        return self.flats

    def has_writers(self) -> bool:
        """Whether a lent view is still alive."""
        if self._lent and self._uses() <= self._own_uses:
            self._lent = False
        return self._lent

    def copy(self, allocator: Allocator | None = None, groups: tuple[Group, ...] | None = None) -> "Store":
        twin = Store(groups or self.groups, allocator or self.allocator)
        for target, source in zip(twin.flats, self.flats, strict=True):
            target.copy_(source)
        return twin

    def keep(self) -> None:
        """Swap borrowed memory for a copy, before the lender takes it back."""
        self.block, self.borrowed, self._flats = self.copy().block, False, None
