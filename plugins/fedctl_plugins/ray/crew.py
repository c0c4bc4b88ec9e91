"""The host's side of the actors: starting them, keeping them fed, and replacing those that are lost."""

import concurrent.futures
import contextlib
import queue
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
import ray.exceptions

from fedctl import Allocator, Backlog, ExecutorContext, JobError, Outcome, Setup, Store, ship

from .actor import Actor, Reply
from .connection import require_connection
from .folder import JobFolder
from .parcels import bytes_of, pack, store_over, unpack

_BATCH_SECONDS = 0.05  # tasks far shorter than this share a call, which costs about a millisecond
_BYTES_PER_SECOND = 2e9  # roughly, of results on their way back: large ones should not wait for each other
_STARTS = 3
_KILL_SECONDS = 3.0
_STRAGGLER_SECONDS = 10.0
_POLL_SECONDS = 1.0  # only to notice a closed connection, or a cluster with no room
_LOST = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)


@dataclass(eq=False)
class _Worker:
    actor: Any
    stage: Literal["unplaced", "loading", "idle", "running"] = "unplaced"
    taken: list[Any] = field(default_factory=list)
    lent: list[Store] = field(default_factory=list)
    must_clean: bool = False
    call: "Future[Any] | None" = None


class Crew:
    """Each actor has one call outstanding at a time. Ray's threads put the ended calls in ``inbox``."""

    def __init__(
        self,
        context: ExecutorContext,
        allocator: Allocator,
        backlog: Backlog,
        inbox: "queue.SimpleQueue[tuple[_Worker, Future[Any]] | None]",
        size: int,
        gpus: float,
        patience: float,
    ) -> None:
        self._context, self._allocator, self._backlog, self._inbox = context, allocator, backlog, inbox
        self._size, self._gpus, self._patience = size, gpus, patience
        self._workers: list[_Worker] = []
        self._objects: weakref.WeakKeyDictionary[Store, tuple[int, Any]] = weakref.WeakKeyDictionary()
        self._setup: Setup | None = None
        self._started = False
        self._failed_starts = 0
        self._seconds_per_cohort = _BATCH_SECONDS
        self._last_life = time.monotonic()

    def start(self, folder: JobFolder) -> Setup:
        try:
            shipped = ship(self._context.workload, elsewhere=True)
        except Exception as error:
            raise JobError(f"the job's model, data or trainer cannot be sent to a Ray node: {error}") from error
        self._job = ray.put(folder), ray.put(shipped), self._gpus > 0
        self._class = ray.remote(num_cpus=1, num_gpus=self._gpus, scheduling_strategy="SPREAD")(Actor)
        for _ in range(self._size):
            self._hire()
        while self._setup is None:
            self._context.check_cancelled()
            if not self._at("running") and (ready := self._at("idle")):
                self._call(ready[0], "running", ready[0].actor.describe)
            self.wait(None)
        setup, self._setup, self._started = self._setup, None, True
        self._backlog.resident = setup.resident
        # A resident trainer's clients stay with the actor that first runs them, so none may have a head start.
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while setup.resident and (self._at("loading") or (self._at("unplaced") and time.monotonic() < deadline)):
            self._context.check_cancelled()
            self.wait(None)
        return setup

    def _at(self, stage: str) -> list[_Worker]:
        return [worker for worker in self._workers if worker.stage == stage]

    def _hire(self) -> None:
        self._workers.append(worker := _Worker(self._class.remote()))
        self._call(worker, "unplaced", worker.actor.placed)

    def _call(self, worker: _Worker, stage: Any, method: Any, *arguments: Any) -> None:
        worker.stage, inbox = stage, self._inbox
        worker.call = method.remote(*arguments).future()
        worker.call.add_done_callback(lambda future: inbox.put((worker, future)))

    def wait(self, timeout: float | None) -> list[Outcome]:
        require_connection()
        self._dispatch()
        outcomes = []
        with contextlib.suppress(queue.Empty):
            ended = self._inbox.get(timeout=_POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS))
            require_connection()
            while True:
                outcomes += self._read(*ended) if ended else []
                ended = self._inbox.get_nowait()
        self._dispatch()
        self._check_for_room()
        return outcomes

    def _check_for_room(self) -> None:
        if len(self._at("unplaced")) < len(self._workers):
            self._last_life = time.monotonic()
        elif time.monotonic() - self._last_life > self._patience:
            needs = f"1 CPU and {self._gpus:g} GPU" if self._gpus else "1 CPU"
            raise JobError(f"for {self._patience:g} s the Ray cluster has had no room for a worker with {needs}")

    def _dispatch(self) -> None:
        if not (idle := self._at("idle")) or not self._backlog:
            return
        fair = -(-len(self._backlog) // (len(idle) + len(self._at("running"))))  # the busy ones will want theirs
        most = max(1, min(fair, int(_BATCH_SECONDS / self._seconds_per_cohort)))
        for worker in idle:
            if taken := self._backlog.take(most, worker):
                self._send(worker, taken)

    def _send(self, worker: _Worker, taken: list[Any]) -> None:
        def name_of(store: Store) -> tuple[int, int]:
            worker.lent.append(store)
            return len(worker.lent) - 1, store.version

        request = pack(([queued.cohort for queued in taken], worker.must_clean), name_of)
        worker.taken, worker.must_clean = taken, False
        # As arguments, so that Ray fetches them to the actor's node before the call starts.
        self._call(worker, "running", worker.actor.run, request, *map(self._object_for, worker.lent))

    def _object_for(self, store: Store) -> Any:
        """One object for each version of a model, which goes when the host has let go of that version."""
        if store not in self._objects or self._objects[store][0] != store.version:
            self._objects[store] = store.version, ray.put(bytes_of(store))
        return self._objects[store][1]

    def _read(self, worker: _Worker, future: "Future[Any]") -> list[Outcome]:
        worker.call = None
        try:
            reply = future.result()
        except _LOST as error:
            return self._bury(worker, error)
        except ray.exceptions.RayError as error:
            raise JobError(f"a Ray worker failed:\n{error}") from None
        if worker.stage == "unplaced":
            self._call(worker, "loading", worker.actor.set_up, *self._job)
            return []
        stage, worker.stage = worker.stage, "idle"
        if stage == "loading":
            if reply is not None:
                raise reply
            return []
        taken, lent, worker.taken, worker.lent = worker.taken, worker.lent, [], []
        self._dispatch()  # so that the actor works while its results are copied
        message = unpack(reply[0], self._store_reader(reply, lent))
        if not self._started:
            self._setup = message
            return []
        outcomes: list[Outcome] = message[0]
        if taken:
            seconds = message[1] + sum(array.nbytes for array in reply[1]) / _BYTES_PER_SECOND
            self._seconds_per_cohort = max(seconds / len(taken), self._seconds_per_cohort / 2, 1e-6)
        return outcomes

    def _store_reader(self, reply: Reply, lent: list[Store]) -> Callable[[Any, Any], Store]:
        def store_of(name: int | tuple[int], groups: Any) -> Store:
            if isinstance(name, tuple):
                return lent[name[0]]
            return store_over(reply[1][name], groups, self._allocator).copy()  # a result outlives the connection

        return store_of

    def _bury(self, worker: _Worker, error: Exception) -> list[Outcome]:
        self._workers.remove(worker)
        ray.kill(worker.actor)
        self._failed_starts += worker.stage in ("unplaced", "loading") or not self._started
        if self._failed_starts >= _STARTS * self._size:
            raise JobError(f"Ray workers keep dying before they can take a task. The last: {error}")
        self._context.emit("worker_lost", level="warning", message=f"a Ray worker was lost; starting another: {error}")
        self._last_life = time.monotonic()
        self._hire()
        return self._backlog.retry(worker.taken, worker)

    def cleanup_memory(self) -> None:
        require_connection()
        for worker in self._workers:
            worker.must_clean = True
        for worker in self._at("idle"):
            self._send(worker, [])

    def close(self) -> None:
        workers, self._workers = self._workers, []
        self._objects.clear()
        calls = [worker.call for worker in workers if worker.call is not None]
        for worker in workers:
            worker.taken, worker.lent, worker.call = [], [], None
        if ray.is_initialized():
            for worker in workers:
                ray.kill(worker.actor)
            concurrent.futures.wait(calls, _KILL_SECONDS)  # a call that is cut off by disconnecting leaks a socket
