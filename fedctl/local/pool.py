"""The host's side of the worker processes: starting them, keeping them fed, and replacing those that die."""

import contextlib
import pickle
import selectors
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from fedctl.backlog import MAX_ATTEMPTS, Backlog
from fedctl.errors import JobError
from fedctl.executor import ExecutorContext
from fedctl.local.arena import Arena
from fedctl.local.channel import HostChannel
from fedctl.local.handle import WorkerHandle
from fedctl.local.process import EXIT_SECONDS, WorkerProcess, hang_up, kill_group
from fedctl.local.window import DeviceLostError, HostWindow, Station
from fedctl.shipping import ship
from fedctl.tasks import Outcome, Setup

# Short tasks share a message: each one takes a core from a worker, and leaves its caches cold.
_SHORT_MESSAGE_SECONDS, _LONG_MESSAGE_SECONDS = 0.003, 0.025
_PREFETCH_SECONDS = 0.05


@dataclass(eq=False)
class Pool:
    context: ExecutorContext
    arena: Arena
    backlog: Backlog
    size: int
    only: list[int] | None
    stations: Sequence[Station] = ()
    _workers: list[WorkerHandle] = field(default_factory=list)
    _idle: list[WorkerHandle] = field(default_factory=list)
    _processes: list[WorkerProcess] = field(default_factory=list)
    _template: WorkerProcess | None = None
    _setups: list[Setup] | None = field(default_factory=list)  # None once started
    _failed_starts: int = 0
    _seconds_per_cohort: float = _PREFETCH_SECONDS

    def __post_init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def start(self) -> Setup:
        workload = self.context.workload
        try:
            self._job = pickle.dumps((workload.code, ship(workload), self.only))
        except Exception as error:
            raise JobError(f"the job's model, data or trainer cannot be sent to a worker: {error}") from error
        self._spawn()
        while not self._setups or ((self._template or self.stations) and len(self._idle) < self.size):
            self.context.check_cancelled()
            self.wait(None)
        setup, self._setups = min(self._setups, key=lambda setup: setup.cohort_size), None  # devices may differ
        self.backlog.resident = setup.resident
        return setup

    def _spawn(self) -> None:
        process = self.context.spares.pop() if self.context.spares else WorkerProcess()
        self._processes.append(process)
        vacant = list(self.stations)
        for taken in filter(None, (worker.station for worker in self._workers)):
            vacant.remove(taken)
        station = next(iter(vacant), None)
        self._watch(process.connection, process.pid, station)
        with contextlib.suppress(OSError):  # its death shows at the next read
            send_handle(process.connection, self.arena.descriptor, process.pid)
            process.connection.send(station)
            process.connection.send_bytes(self._job)

    def _fork(self, template: WorkerProcess) -> None:
        ours, theirs = Pipe()
        with theirs:
            try:
                send_handle(template.connection, theirs.fileno(), template.pid)
            except OSError:
                ours.close()
                self._template = None
            else:
                self._watch(ours, None)

    def _watch(self, connection: Connection, pid: int | None, station: Station | None = None) -> None:
        channel = HostWindow(connection, self.arena, station) if station else HostChannel(connection, self.arena)
        worker = WorkerHandle(channel, pid, station)
        self._workers.append(worker)
        self._selector.register(connection, selectors.EVENT_READ, worker)

    def _forget(self, worker: WorkerHandle) -> None:
        self._selector.unregister(worker.channel.connection)
        self._workers.remove(worker)
        if worker in self._idle:
            self._idle.remove(worker)

    def _replenish(self) -> None:
        while len(self._workers) < self.size:
            self._fork(self._template) if self._template else self._spawn()

    def wait(self, timeout: float | None) -> list[Outcome]:
        self._dispatch(is_needed=timeout != 0)
        outcomes = []
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._woken.recv(4096)
            else:
                outcomes += self._read(key.data)
        self._dispatch(is_needed=timeout != 0)
        return outcomes

    def _dispatch(self, is_needed: bool) -> None:
        """While the workflow has results to get on with, tiny tasks wait to share a message."""
        fewest = self._cohorts_in(_SHORT_MESSAGE_SECONDS)
        if len(self.backlog) < (1 if is_needed else fewest):
            return
        share = self.context.core_share()
        for worker in self._idle[::-1]:
            if share is not None and sum(bool(each.requests) for each in self._workers) >= share:
                return
            if taken := self.backlog.take(min(-(-len(self.backlog) // self.size), self._portion()), worker):
                self._idle.remove(worker)
                worker.send(taken)
        # A second request spares a worker the wait for the host. The last cohorts go to whoever is free first.
        if self._seconds_per_cohort < _PREFETCH_SECONDS and not self.stations and (share or self.size) >= self.size:
            for worker in self._workers:
                has_room = len(worker.requests) == 1 and len(self.backlog) >= self.size * fewest
                if has_room and (taken := self.backlog.take(self._portion(), worker)):
                    worker.send(taken)

    def _cohorts_in(self, seconds: float) -> int:
        return max(1, int(seconds / self._seconds_per_cohort))

    def _portion(self) -> int:
        """Messages shrink with the backlog, so that the workers finish together."""
        portion = min(len(self.backlog) // (3 * self.size), self._cohorts_in(_LONG_MESSAGE_SECONDS))
        return max(portion, self._cohorts_in(_SHORT_MESSAGE_SECONDS))

    def _read(self, worker: WorkerHandle) -> list[Outcome]:
        try:
            message: Any = worker.receive() if worker.ready else worker.channel.receive()
        except (EOFError, OSError):
            self._replace(worker, "died")
            return self.backlog.retry(worker.unfinished(), worker)
        except DeviceLostError as error:
            self._replace(worker, "lost its device to a failed kernel")
            return self.backlog.isolate(worker.unfinished(), str(error), worker)
        if not worker.ready:
            self._greet(worker, *message)
            return []
        outcomes, seconds = message
        if seconds is not None:
            self._seconds_per_cohort = max(seconds, self._seconds_per_cohort / 2, 1e-6)
        if not worker.requests:
            self._idle.append(worker)
        return list(outcomes)

    def _greet(self, worker: WorkerHandle, pid: int, setup: Setup | Exception | None, forks: bool) -> None:
        if isinstance(setup, Exception):
            raise setup
        if self._setups is not None and setup is not None:
            self._setups.append(setup)
        worker.pid, worker.ready = pid, True
        if forks:
            self._forget(worker)
            self._template = next(process for process in self._processes if process.pid == pid)
        else:
            self._idle.append(worker)
        self._replenish()

    def _replace(self, worker: WorkerHandle, cause: str) -> None:
        self._forget(worker)
        worker.channel.close()
        if worker.pid is not None:
            kill_group(worker.pid)
        self._failed_starts += not worker.ready
        if self._failed_starts >= MAX_ATTEMPTS * self.size:
            raise JobError("workers keep dying while they load the job: a crash, an exit, or too little memory")
        self.context.emit("worker_lost", level="warning", message=f"worker {worker.pid} {cause}; starting another")
        self._replenish()

    def cleanup_memory(self) -> None:
        for worker in self._workers:
            worker.must_clean = True
        while self._idle:
            self._idle.pop().send([])

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        for worker in self._workers:
            hang_up(worker.channel.connection)
            worker.channel.close()
            if worker.pid is not None and (worker.requests or not worker.ready):
                kill_group(worker.pid)
        for process in self._processes:
            hang_up(process.connection)
        for process in self._processes:
            process.close(EXIT_SECONDS)
        self._workers.clear()
        self._idle.clear()
        for resource in (self._selector, self._woken, self._waker):
            resource.close()
