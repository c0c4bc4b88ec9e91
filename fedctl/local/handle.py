"""The host's view of one worker: the requests that it has yet to answer."""

import contextlib
from collections import Counter, deque
from dataclasses import dataclass, field

from fedctl.backlog import Queued
from fedctl.local.arena import Address
from fedctl.local.channel import HostChannel
from fedctl.local.window import DeviceLostError, Station
from fedctl.store import Store
from fedctl.tasks import Outcome

# Fits any socket's buffer. A longer write could block while the worker is blocked writing its reply.
_NEVER_BLOCKS = 4096


@dataclass
class Request:
    cohorts: list[Queued]
    lent: dict[Address, Store] = field(default_factory=dict)
    unwritten: bytes | None = None

    @property
    def tasks(self) -> int:
        return sum(len(queued.cohort) for queued in self.cohorts)


@dataclass(eq=False)
class WorkerHandle:
    channel: HostChannel
    pid: int | None
    station: Station | None
    ready: bool = False
    must_clean: bool = False
    requests: deque[Request] = field(default_factory=deque)
    _owed: Counter[int] = field(default_factory=Counter)  # blocks, by size
    _per_task: Counter[int] = field(default_factory=Counter)  # the most that a task has needed

    def send(self, cohorts: list[Queued]) -> None:
        channel, request = self.channel, Request(cohorts)
        message, self.must_clean = (
            (self._repayment(request.tasks), [queued.cohort for queued in cohorts], self.must_clean),
            False,
        )
        self.requests.append(request)
        channel.lent = request.lent
        with contextlib.suppress(OSError):  # its death shows at the next read
            request.unwritten = channel.encode(message)
            if len(self.requests) == 1 or len(request.unwritten) <= _NEVER_BLOCKS:
                self._write(request)

    def _repayment(self, tasks: int) -> list[Address]:
        blocks = []
        for size, owed in self._owed.items():
            spare = self.channel.arena.spare(size, min(owed, tasks * self._per_task[size]))
            self._owed[size] -= len(spare)
            blocks += spare
        return blocks

    def _write(self, request: Request) -> None:
        content, request.unwritten = request.unwritten, None
        if content is not None:
            with contextlib.suppress(OSError):
                self.channel.connection.send_bytes(content)

    def receive(self) -> tuple[list[Outcome], float | None]:
        """The oldest request's outcomes, and the seconds that each cohort took. Raises if the worker is lost."""
        self.channel.lent = self.requests[0].lent if self.requests else {}
        self.channel.given.clear()
        if isinstance(reply := self.channel.receive(), DeviceLostError):
            raise reply
        outcomes, seconds = reply
        request, self.channel.lent = self.requests.popleft(), {}
        for size, blocks in self.channel.given.items():
            self._owed[size] += blocks
            self._per_task[size] = max(self._per_task[size], -(-blocks // request.tasks))
        if self.requests:
            self._write(self.requests[0])
        return outcomes, seconds / len(request.cohorts) if request.cohorts else None

    def unfinished(self) -> list[Queued]:
        """After its death. Only the first request can be to blame."""
        for request in list(self.requests)[1:]:
            for queued in request.cohorts:
                queued.attempts -= 1
        return [queued for request in self.requests for queued in request.cohorts]
