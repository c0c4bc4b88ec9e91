"""Shared memory: one nameless file that every process of a job maps, cut into pooled blocks.

A nameless file cannot outlive its processes, and is not bound by the size of ``/dev/shm``.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from fedctl.store import ALIGNMENT, Block, DeviceBlock

Address = tuple[int, int, int, int]  # a segment's start and length in the file; the block's offset in it, and size
_FIRST_SEGMENT = 16 << 20
_CLOSE_ON_EXEC = 1


class SharedBlock:
    __slots__ = ("address", "arena", "mapping", "release")

    def __init__(self, arena: "Arena", address: Address, release: Callable[[Address], None] | None) -> None:
        self.release = release
        self.arena, self.address, self.mapping = arena, address, arena.mapping(address)

    def tensor(self) -> Tensor:
        buffer = (ctypes.c_char * self.address[3]).from_buffer(self.mapping, self.address[2])
        buffer.block = self  # type: ignore[attr-defined]  # the block is reused only once its last view has gone
        return torch.frombuffer(buffer, dtype=torch.uint8)

    def __del__(self) -> None:
        if self.release is not None:
            self.release(self.address)


class Arena:
    """Reuses blocks, because touching fresh pages costs several times more than copying a model."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file() if descriptor is None else descriptor
        self._mappings: dict[int, mmap.mmap] = {}
        self._free: defaultdict[int, list[Address]] = defaultdict(list)
        self._mapped: set[Address] = set()  # the blocks whose pages this process has touched
        self._segment, self._used, self._total = (0, 0), 0, 0
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> Block:
        # Sizes are rounded to within an eighth, so that varying ones still find blocks to reuse.
        step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
        size = -(-nbytes // step) * step
        with self._lock:
            if self.descriptor < 0:  # a model has outlived its job
                return DeviceBlock(nbytes, torch.device("cpu"))
            free = self._free[size]
            is_reused = bool(free)
            block = SharedBlock(self, address := free.pop() if free else self._carve(size), free.append)
            if is_reused and address not in self._mapped:
                # Reading maps another process's pages sixteen at a time, where writing would fault on each.
                block.mapping[address[2] : address[2] + nbytes : mmap.PAGESIZE]
            self._mapped.add(address)
            return block

    def adopt(self, address: Address) -> SharedBlock:
        """A block that another process has given to this one, and that joins this pool when it is let go."""
        with self._lock:
            return SharedBlock(self, address, self._free[address[3]].append)

    def spare(self, size: int, most: int) -> list[Address]:
        """Take free blocks out of the pool, to give to another process."""
        with self._lock:
            free = self._free[size]
            return [free.pop() for _ in range(min(most, len(free)))]

    def _carve(self, size: int) -> Address:
        if self._used + size > self._segment[1]:
            length = -(-max(size, self._total, _FIRST_SEGMENT) // _FIRST_SEGMENT) * _FIRST_SEGMENT
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                start = os.fstat(self.descriptor).st_size
                os.ftruncate(self.descriptor, start + length)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
            self._segment, self._used, self._total = (start, length), 0, self._total + length
        self._used += size
        return (*self._segment, self._used - size, size)

    def mapping(self, address: Address) -> mmap.mmap:
        start, length = address[:2]
        if start not in self._mappings:
            self._mappings[start] = mmap.mmap(self.descriptor, length, offset=start)
        return self._mappings[start]

    def _give_back(self, address: Address) -> None:
        """Return a block's whole pages to the system, where it can take them."""
        start, _, offset, size = address
        first, last = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE, (offset + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if last > first and hasattr(mmap, "MADV_REMOVE") and (mapping := self._mappings.get(start)):
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_REMOVE, first, last - first)

    def trim(self) -> None:
        with self._lock:
            for free in self._free.values():
                for address in list(free):
                    self._give_back(address)

    def close(self) -> None:
        with self._lock:
            if self.descriptor >= 0:
                self.trim()
                os.close(self.descriptor)
                self.descriptor = -1
                self._mappings.clear()  # each is unmapped with the last block in it


def nameless_file() -> int:
    # From the C library, because conda's Python is built without os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := int(create(b"fedctl", _CLOSE_ON_EXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
