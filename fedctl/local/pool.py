"""The host's side of the worker processes: starting them, keeping them fed, and replacing those that die."""

import contextlib
import pickle
import selectors
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle

from fedctl.backlog import MAX_ATTEMPTS, Backlog, Queued
from fedctl.errors import JobError
from fedctl.executor import ExecutorContext
from fedctl.local.arena import Arena
from fedctl.local.channel import HostChannel
from fedctl.local.process import EXIT_SECONDS, WorkerProcess, kill_group
from fedctl.local.window import HostWindow, Station
from fedctl.shipping import ship
from fedctl.tasks import Outcome, Setup

_BATCH_SECONDS = 0.003  # tasks far shorter than this share a message


@dataclass(eq=False)
class _Worker:
    channel: HostChannel
    pid: int | None
    station: Station | None
    ready: bool = False
    running: list[Queued] | None = None
    must_clean: bool = False


@dataclass(eq=False)
class Pool:
    """A worker has one request at a time, so neither side can block while the other is writing."""

    context: ExecutorContext
    arena: Arena
    backlog: Backlog
    size: int
    only: list[int] | None
    stations: Sequence[Station] = ()
    _workers: list[_Worker] = field(default_factory=list)
    _idle: list[_Worker] = field(default_factory=list)
    _processes: list[WorkerProcess] = field(default_factory=list)
    _template: WorkerProcess | None = None
    _setups: list[Setup] | None = field(default_factory=list)  # None once started
    _failed_starts: int = 0
    _seconds_per_cohort: float = _BATCH_SECONDS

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
        process, self.context.spare = self.context.spare or WorkerProcess(), None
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
        worker = _Worker(channel, pid, station)
        self._workers.append(worker)
        self._selector.register(connection, selectors.EVENT_READ, worker)

    def _forget(self, worker: _Worker) -> None:
        self._selector.unregister(worker.channel.connection)
        self._workers.remove(worker)
        if worker in self._idle:
            self._idle.remove(worker)

    def _replenish(self) -> None:
        while len(self._workers) < self.size:
            self._fork(self._template) if self._template else self._spawn()

    def wait(self, timeout: float | None) -> list[Outcome]:
        self._dispatch()
        outcomes = []
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._woken.recv(4096)
            else:
                outcomes += self._read(key.data)
        self._dispatch()
        return outcomes

    def _dispatch(self) -> None:
        for worker in self._idle[::-1]:
            if not self.backlog:
                return
            share = self.context.core_share()
            if share is not None and sum(each.running is not None for each in self._workers) >= share:
                return
            fair = -(-len(self.backlog) // self.size)
            if taken := self.backlog.take(max(1, min(fair, int(_BATCH_SECONDS / self._seconds_per_cohort))), worker):
                self._idle.remove(worker)
                self._send(worker, taken)

    def _send(self, worker: _Worker, taken: list[Queued]) -> None:
        returned = worker.channel.returned[:]
        del worker.channel.returned[: len(returned)]
        request = returned, [queued.cohort for queued in taken], worker.must_clean
        worker.running, worker.must_clean = taken, False
        with contextlib.suppress(OSError):  # its death shows at the next read
            worker.channel.send(request)

    def _read(self, worker: _Worker) -> list[Outcome]:
        channel = worker.channel
        # No process will reuse the memory of a worker's first message, which holds the initial model.
        channel.release = channel.returned.append if worker.ready else self.arena.give_back
        try:
            message = channel.receive()
        except (EOFError, OSError):
            return self._bury(worker)
        if not worker.ready:
            self._greet(worker, *message)
            return []
        outcomes: list[Outcome] = message[0]
        if worker.running:
            self._seconds_per_cohort = max(message[1] / len(worker.running), self._seconds_per_cohort / 2, 1e-6)
        worker.running = None
        channel.sent.clear()
        self._idle.append(worker)
        return outcomes

    def _greet(self, worker: _Worker, pid: int, setup: Setup | Exception | None, forks: bool) -> None:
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

    def _bury(self, worker: _Worker) -> list[Outcome]:
        self._forget(worker)
        worker.channel.close()
        if worker.pid is not None:
            kill_group(worker.pid)
        self._failed_starts += not worker.ready
        if self._failed_starts >= MAX_ATTEMPTS * self.size:
            raise JobError("workers keep dying while they load the job: a crash, an exit, or too little memory")
        self.context.emit("worker_lost", level="warning", message=f"worker {worker.pid} died; starting another")
        self._replenish()
        return self.backlog.retry(worker.running or [], worker)

    def cleanup_memory(self) -> None:
        for worker in self._workers:
            worker.must_clean = True
        while self._idle:
            self._send(self._idle.pop(), [])

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        for worker in self._workers:
            worker.channel.close()
            if worker.pid is not None and (worker.running or not worker.ready):
                kill_group(worker.pid)
        for process in self._processes:
            process.connection.close()
        for process in self._processes:
            process.close(EXIT_SECONDS)
        self._workers.clear()
        self._idle.clear()
        for resource in (self._selector, self._woken, self._waker):
            resource.close()
