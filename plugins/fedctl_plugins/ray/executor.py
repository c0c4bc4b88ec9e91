"""The `ray` executor. This module loads without Ray."""

import contextlib
import queue
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fedctl import Arena, Backlog, Executor, ExecutorContext, Outcome, Plan, Problem, Setup, SpecError, Task

from .connection import connected, import_ray, split_address
from .folder import JobFolder

if TYPE_CHECKING:
    from .crew import Crew


class RayExecutor(Executor):
    """Runs a simulation in long-lived actors on an existing Ray cluster. It never starts or stops one.

    Args:
        address: The head node's `host:port`. `auto` is this process's own Ray connection, or else `RAY_ADDRESS`, or
            else the cluster that was last started on this machine.
        workers: How many actors, with a CPU each. By default as many as the cluster holds, up to one for each client.
        gpus_per_worker: 1 gives each actor a GPU, and a fraction lets several share one.
        lanes: How many cohorts to cut at a time; by default, the actors that the cluster could hold. It shapes the
            rounding of stacked training, which `workers` never does.
        files: Patterns for further files in the job's folder that the nodes need. Python files are always sent.
        placement_timeout: Fail after this many seconds in which the cluster has no room for a single actor.
    """

    opens_connections = True
    max_workers: int | None = None  # a host's limit on what `auto` starts

    def __init__(
        self,
        address: str = "auto",
        workers: PositiveInt | Literal["auto"] = "auto",
        gpus_per_worker: NonNegativeFloat = 0,
        lanes: PositiveInt | Literal["auto"] = "auto",
        files: tuple[str, ...] = (),
        placement_timeout: PositiveFloat = 300,
    ) -> None:
        self.address, self.workers, self.gpus_per_worker = address, workers, gpus_per_worker
        self.lanes, self.files, self.placement_timeout = lanes, files, placement_timeout
        if problems := self._problems():
            raise SpecError(problems)
        self._backlog = Backlog()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # its put is safe in a signal handler
        self._held = contextlib.ExitStack()
        self._crew: Crew | None = None

    def _problems(self) -> list[Problem]:
        problems = [
            Problem("files", f"{pattern!r} must name files inside the job's folder")
            for pattern in self.files
            if not PurePath(pattern).parts or PurePath(pattern).is_absolute() or ".." in PurePath(pattern).parts
        ]
        if self.gpus_per_worker > 1:
            problems.append(Problem("gpus_per_worker", "a worker uses one GPU at most"))
        try:
            _ = self.address == "auto" or split_address(self.address)
        except ValueError as error:
            problems.append(Problem("address", str(error)))
        return problems

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        if self.files and not plan.workload.code.trusted:
            yield Problem("executor.files", "sends files by pattern, which this host does not allow")

    def start(self, context: ExecutorContext) -> Setup:
        ray = import_ray()
        from .crew import Crew

        folder = JobFolder.gather(context.workload, self.files)
        self._held.enter_context(connected(self.address))
        room = sum(self._room_on(node["Resources"]) for node in ray.nodes() if node["Alive"])
        if not room and self.workers == "auto":
            needs = "a CPU and a GPU" if self.gpus_per_worker else "a CPU"
            message = f"no node of the cluster has {needs}; if it scales up on demand, give a number"
            raise SpecError([Problem("executor.workers", message)])
        most = min(room, len(context.workload.names), self.max_workers or room)
        self.parallelism = most if self.workers == "auto" else self.workers
        self.cohort_lanes = max(room, 1) if self.lanes == "auto" else self.lanes
        self.allocator = arena = Arena()
        self._held.callback(arena.close)
        self._crew = Crew(
            context, arena, self._backlog, self._inbox, self.parallelism, self.gpus_per_worker, self.placement_timeout
        )
        self._held.callback(self._crew.close)
        setup = self._crew.start(folder)
        setup.resolved |= {"executor.workers": self.parallelism, "executor.lanes": self.cohort_lanes}
        return setup

    def _room_on(self, resources: dict[str, float]) -> int:
        cpus = int(resources.get("CPU", 0))
        return min(cpus, int(resources.get("GPU", 0)) * int(1 / self.gpus_per_worker)) if self.gpus_per_worker else cpus

    def submit(self, cohort: list[Task], priority: float) -> None:
        self._backlog.add(cohort, priority)

    def discard(self, task: int) -> None:
        self._backlog.discard(task)

    def wait(self, timeout: float | None) -> list[Outcome]:
        assert self._crew is not None
        return self._crew.wait(timeout)

    def wake(self) -> None:
        self._inbox.put(None)

    def cleanup_memory(self) -> None:
        if self._crew and isinstance(self.allocator, Arena):
            self._crew.cleanup_memory()
            self.allocator.trim()

    def close(self, completed: bool) -> None:
        self._crew, self._backlog, self._inbox = None, Backlog(), queue.SimpleQueue()
        self._held.close()
