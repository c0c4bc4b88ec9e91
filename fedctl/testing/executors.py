"""Checks that an executor runs tasks as the local one does, and lets go of all that it took."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedctl.errors import JobCancelledError, JobError
from fedctl.plan import make_plan
from fedctl.testing.trials import SMALL_JOB, Bench, CheckError, Trace, run_checks

Deploy = Callable[[dict[str, Any]], AbstractContextManager[dict[str, Any]]]
CANCEL_SECONDS = 10
_START_SECONDS = 10
_SETTLE_SECONDS = 3


def check_executor(
    executor: Any,
    *,
    deploy: Deploy = contextlib.nullcontext,
    skip: Sequence[str] = (),
    timeout: float = 120,
    plugins: Sequence[object] = (),
) -> list[str]:
    """Run small jobs on an executor. Raises ``CheckError``, or returns the checks that it passed.

    "training": FedAvg and its evaluation agree with the local executor, within rounding. "tasks": seeds, client state,
    meta, extras, deltas and errors all arrive. "lost_worker": a killed worker's task runs again; not for real sites.
    "cancel": a job with stuck trainers stops within ten seconds. "leftovers": the jobs after the first leave no
    thread, child process or descriptor.

    Args:
        executor: As in a job: a name, a class, or a dict with a ``type``.
        deploy: For executors that need more than a spec. Given each job, it yields the one to run, with its sites up.
        skip: The names of checks to leave out.
        timeout: The seconds after which one job counts as hung.
        plugins: Hook implementations for every job.
    """
    checks = _Checks(executor, deploy, plugins)
    names = ("training", "tasks", "lost_worker", "cancel", "leftovers")
    return run_checks({name: getattr(checks, name) for name in names}, skip, timeout, plugins)


def _probe(task: str, marker: Path) -> dict[str, Any]:
    return {
        "workflow": {"type": "fedctl.testing.probe:Probe", "task": task},
        "clients": {"count": 3, "on_error": "skip"},
        "model": {"type": "mlp", "sizes": [2, 2]},
        "trainer": {"type": "fedctl.testing.probe:ProbeTrainer", "marker": str(marker), "host": os.getpid()},
        "executor": SMALL_JOB["executor"],
    }


class _Checks:
    def __init__(self, executor: Any, deploy: Deploy, plugins: Sequence[object]) -> None:
        self._executor, self._deploy, self._plugins = executor, deploy, plugins
        self._real_sites, self._jobs = False, 0
        self._baseline: set[str] = set()

    @contextlib.contextmanager
    def _deployed(self, spec: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._deploy({**spec, "executor": self._executor}) as deployed:
            with contextlib.closing(make_plan(deployed, plugins=self._plugins)) as plan:
                self._real_sites = plan.executor.wall_clock
            yield deployed
        self._jobs += 1
        if self._jobs == 1:  # only after one job, since libraries keep what they first set up
            self._baseline = _resources()

    def _compare(self, check: str, bench: Bench, spec: dict[str, Any]) -> bool:
        expected: Trace = bench.run(check, spec)
        with self._deployed(spec) as deployed:
            actual = bench.run(check, deployed)
        if difference := actual.difference(expected, exact=False, clock=not self._real_sites):
            raise CheckError(check, f"its run differs from the local executor's: {difference}")
        return True

    def training(self, bench: Bench) -> bool:
        job = {**SMALL_JOB, "workflow": {"type": "fedavg", "num_rounds": 2}, "clients": {"count": 3}}
        return self._compare("training", bench, {**job, "data": "fedctl.testing.probe:three_clients_data"})

    def tasks(self, bench: Bench) -> bool:
        return self._compare("tasks", bench, _probe("train", bench.engine.root / "unused"))

    def lost_worker(self, bench: Bench) -> bool:
        marker = bench.engine.root / "crashed"
        return (
            not self._real_sites
            and self._compare("lost_worker", bench, _probe("crash_once", marker))
            and marker.exists()
        )

    def cancel(self, bench: Bench) -> bool:
        marker = bench.engine.root / "stuck"
        with self._deployed(_probe("hang", marker)) as deployed:
            job = bench.engine.submit(deployed)
            next((event for event in job.events() if event.type == "task_sent"), None)
            _wait_until(marker.exists, _START_SECONDS)  # a trainer on another machine cannot say that it has begun
            job.cancel()
            try:
                job.result(CANCEL_SECONDS)
            except JobCancelledError:
                return True
            except TimeoutError:
                advice = "wake() must end a wait(), and close() must not wait for trainers"
                raise CheckError(
                    "cancel", f"the job was still going {CANCEL_SECONDS} seconds later; {advice}"
                ) from None
            except JobError as error:
                raise CheckError("cancel", str(error)) from None
        raise CheckError("cancel", "the job completed, though its trainers never answered")

    def leftovers(self, bench: Bench) -> bool:
        while self._jobs < 2:
            self.tasks(bench)
        baseline = self._baseline
        if not _wait_until(lambda: _resources() <= baseline, _SETTLE_SECONDS):
            raise CheckError("leftovers", f"these outlived their jobs: {', '.join(sorted(_resources() - baseline))}")
        return True


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds


def _resources() -> set[str]:
    """Child processes are seen only where there is a /proc."""
    gc.collect()
    held = {f"the thread {thread.name!r}" for thread in threading.enumerate()}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                held.add(f"the process {process.name}")
    return held | {f"open descriptors beyond {count}" for count in range(len(os.listdir("/dev/fd")))}
