"""The default executor."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeInt

from fedctl.backlog import Backlog
from fedctl.executor import Executor, ExecutorContext
from fedctl.hoststate import as_in_a_worker
from fedctl.local.arena import Arena
from fedctl.local.pool import Pool
from fedctl.local.window import Station
from fedctl.runtime import Runtime
from fedctl.store import allocator_for
from fedctl.tasks import Outcome, Setup, Task


class LocalExecutor(Executor):
    """Runs tasks in single-threaded worker processes, over shared memory.

    Args:
        workers: How many; by default, the usable cores. 0 runs tasks in the caller, for debugging.
    """

    only: list[int] | None = None
    """The clients whose data is here, if not all. For executors that keep a local one for the server's own tasks."""
    stations: Sequence[Station] = ()
    """For executors whose models live on devices: one for each worker."""

    def __init__(self, workers: NonNegativeInt | Literal["auto"] = "auto") -> None:
        self.workers = workers
        self._backlog = Backlog()
        self._arena: Arena | None = None
        self._pool: Pool | None = None
        self._inline: Runtime | None = None

    def start(self, context: ExecutorContext) -> Setup:
        workers = context.cores if self.workers == "auto" else self.workers
        self.parallelism = max(workers, 1)
        self.allocator = self._arena = Arena()
        if self.stations:
            self.allocator = allocator_for(self.stations[0].host_device)
        if workers:
            self._pool = Pool(context, self._arena, self._backlog, workers, self.only, self.stations)
            setup = self._pool.start()
        else:
            self._inline = Runtime(context.workload, allocator=self._arena, only=self.only)
            with as_in_a_worker(context.workload.code):
                setup = self._inline.set_up()
        if self.only is None and not self.stations:
            setup.resolved["executor.workers"] = workers
        return setup

    def submit(self, cohort: list[Task], priority: float) -> None:
        self._backlog.add(cohort, priority)

    def discard(self, task: int) -> None:
        self._backlog.discard(task)

    def wait(self, timeout: float | None) -> list[Outcome]:
        if self._pool:
            return self._pool.wait(timeout)
        if timeout == 0 or self._inline is None:
            return []
        with as_in_a_worker(self._inline.workload.code):
            return [outcome for queued in self._backlog.take() for outcome in self._inline.run(queued.cohort)]

    def wake(self) -> None:
        if pool := self._pool:
            pool.wake()

    def cleanup_memory(self) -> None:
        if self._pool:
            self._pool.cleanup_memory()
        if self._arena:
            self._arena.trim()

    def close(self, completed: bool) -> None:
        pool, self._pool, self._inline, self._backlog = self._pool, None, None, Backlog()
        if pool:
            pool.close()
        if self._arena:
            self._arena.close()
