"""The interface of an executor, which only runs tasks. Timeouts, quorums and the clock are the scheduler's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedctl.local.process import WorkerProcess
from fedctl.spec import JobSpec
from fedctl.store import Allocator
from fedctl.tasks import Outcome, Setup, Task
from fedctl.workload import Workload


@dataclass
class ExecutorContext:
    """``cores`` is the machine's usable count. ``core_share()`` is how many of them this job may keep busy now.

    ``document`` is the resolved spec and ``path`` the run directory. Call ``emit`` and ``check_cancelled`` only from
    the thread that calls the executor.
    """

    spec: JobSpec
    document: Mapping[str, Any]
    workload: Workload
    path: Path
    cores: int
    core_share: Callable[[], int | None]
    emit: Callable[..., None]
    check_cancelled: Callable[[], None]
    spares: list[WorkerProcess] = field(default_factory=list)  # started early, for the local executor to take


class Executor(ABC):
    """Every method but ``wake`` and ``checkpointed`` is called from the job's one thread."""

    wall_clock = False
    """True for real sites: results count when they arrive, and the data is not on this machine."""
    simulates_clients = True
    """Whether ``reply_delay``, ``dropout`` and ``offline`` apply."""
    parallelism = 1
    """How many cohorts can run at once. Set by ``start``."""
    cohort_lanes: int | None = None
    """How many cohorts to cut at a time, if not one per core. It shapes the bits, so never derive it from workers."""
    allocator: Allocator
    """The memory in which models are cheapest to send. Set by ``start``."""

    @abstractmethod
    def start(self, context: ExecutorContext) -> Setup:
        """Start the workers. Raises SpecError or JobError if the job cannot be set up."""

    @abstractmethod
    def submit(self, cohort: list[Task], priority: float) -> None:
        """Queue tasks that must run together, in this order. Lower priorities are needed sooner."""

    @abstractmethod
    def wait(self, timeout: float | None) -> list[Outcome]:
        """Block until there are outcomes, the timeout passes or ``wake`` is called. A task has one outcome at most."""

    @abstractmethod
    def wake(self) -> None:
        """From any thread or a signal handler: make the present or the next ``wait`` return."""

    @abstractmethod
    def close(self, completed: bool) -> None:
        """Release everything, within seconds even if a trainer is stuck. Also called when ``start`` failed."""

    def discard(self, task: int) -> None:  # noqa: B027
        """The scheduler no longer wants this task's outcome."""

    def unreachable(self) -> Collection[int]:
        """The clients that cannot be given a task now."""
        return ()

    def checkpointed(self, oldest_states: Mapping[int, bytes]) -> None:  # noqa: B027
        """From the writer's thread: no resume can now go back beyond these client states."""

    def cleanup_memory(self) -> None:  # noqa: B027
        """Have the workers give unused memory back."""
