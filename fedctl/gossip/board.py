"""What the learners of a buffer share, whether they are threads or processes. No lock here can die with its holder."""

import contextlib
import fcntl
import mmap
import os
import select
import threading
import weakref
from collections.abc import Iterable
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from fedctl.local.arena import nameless_file

_COLUMNS = 7
_GONE = -1


class Board:
    """A row of counters for each rank, followed by ``spare`` bytes. Each rank also has a bell to wait on.

    ``unread[i, j]`` is the number of the message that i has left for j, or 0.
    """

    def __init__(self, size: int, spare: int, inherited: list[Any] | None = None) -> None:
        self._size, self._spare = size, spare
        counters = size * (_COLUMNS + size)
        start = -(-counters * 8 // mmap.PAGESIZE) * mmap.PAGESIZE
        if inherited is None:
            self._descriptors = [nameless_file(), *(end for _ in range(size) for end in os.pipe())]
            os.ftruncate(self._descriptors[0], start + spare)
            for end in self._descriptors[1:]:
                os.set_blocking(end, False)
        else:
            self._descriptors = [descriptor.detach() for descriptor in inherited]
        weakref.finalize(self, _close, self._descriptors).atexit = False
        self._file, self._ears, self._bells = self._descriptors[0], self._descriptors[1::2], self._descriptors[2::2]
        memory = mmap.mmap(self._file, start + spare)
        self.spare = memoryview(memory)[start:]
        table = np.frombuffer(memory, np.int64, counters).reshape(-1, size)
        self.sent, self.mixed, self.misses, self.rotations, self.rotating, self.writing, self._owner = table[:_COLUMNS]
        self.unread = table[_COLUMNS:]
        self._threads = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (self._size, self._spare, [DupFd(descriptor) for descriptor in self._descriptors])

    def attend(self, rank: int) -> None:
        """Note that this thread plays the rank, until it or its process ends."""
        if not hasattr(self._threads, "life") or self._threads.life.pid != os.getpid():
            self._threads.life = _Life(self)
        fcntl.lockf(self._file, fcntl.LOCK_SH, 1, os.getpid())  # the system drops it when the process ends
        if self._owner[rank] != self._threads.life.mark:
            self._owner[rank] = self._threads.life.mark
            self.fence(rank)

    def fence(self, rank: int) -> None:
        """Make this thread's writes visible before its next reads and writes, by taking a lock in the kernel."""
        self.ring([rank])

    def leave(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._owner[rank] = _GONE
            self.ring(range(self._size))

    def is_gone(self, rank: int) -> bool:
        """False for a rank that has yet to make its first call."""
        mark = int(self._owner[rank])
        if mark > 0 and (pid := mark >> 32) != os.getpid():
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, pid)
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, pid)
                return True
        return mark == _GONE

    def ring(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            with contextlib.suppress(BlockingIOError):  # it is ringing already
                os.write(self._bells[rank], b"!")

    def listen(self, rank: int, seconds: float) -> None:
        poll = select.poll()
        poll.register(self._ears[rank], select.POLLIN)
        if poll.poll(seconds * 1000):
            os.read(self._ears[rank], 1 << 16)


class _Life:
    """Lives in a thread's local storage, which Python clears as the thread ends."""

    def __init__(self, board: Board) -> None:
        self.pid, self._board = os.getpid(), weakref.ref(board)
        self.mark = self.pid << 32 | threading.get_native_id() & 0xFFFFFFFF

    def __del__(self, getpid: Any = os.getpid) -> None:
        if (board := self._board()) is not None and self.pid == getpid():  # a fork clears the other threads too
            board.leave(rank for rank, mark in enumerate(board._owner) if mark == self.mark)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
