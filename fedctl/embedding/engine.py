"""Runs the jobs of a host's users, several at a time."""

import asyncio
import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fedctl.embedding.job import Job, LiveJob
from fedctl.embedding.limits import Limits
from fedctl.embedding.nursery import Nursery
from fedctl.embedding.records import is_run, read_grant, write_grant
from fedctl.embedding.stream import Feed
from fedctl.errors import SpecError
from fedctl.jobrun import JobRun
from fedctl.local.executor import LocalExecutor
from fedctl.local.process import usable_cores
from fedctl.plan import SpecSource, make_plan
from fedctl.policy import Policy

Location = str | os.PathLike[str]
_STOP_SECONDS = 10
_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


class Engine:
    """Safe to use from any thread or event loop. Leaving its ``with`` block cancels the jobs that have not ended.

    Args:
        root: The folder of the run directories. Only the host may be able to write there.
        plugins: Hook implementations for every job. They are called before a job's own, and so can overrule them.
        max_jobs: How many jobs run at once; by default, one for each core. The rest wait their turn.
        limits: The most that one job may use.
        allow: The names of the components that may open connections, such as "network".
        trusted: Let specs name any code, file or component.
        keep_warm: Keep one idle process between jobs, which spares the next job's workers the import of torch.
    """

    def __init__(
        self,
        root: Location = "runs",
        plugins: Sequence[object] = (),
        *,
        max_jobs: int | None = None,
        limits: Limits | None = None,
        allow: Collection[str] = (),
        trusted: bool = False,
        keep_warm: bool = False,
    ) -> None:
        if max_jobs is not None and max_jobs < 1:
            raise ValueError(f"max_jobs must be 1 or more, but is {max_jobs}")
        if isinstance(allow, str):
            raise TypeError(f"allow takes a list of names, such as [{allow!r}]")
        self.root, self._cores = Path(root).resolve(), usable_cores()
        self.max_jobs, self.limits = max_jobs or self._cores, limits or Limits()
        self._plugins = list(plugins)
        self._new_policy = functools.partial(Policy, trusted, frozenset(allow), runs=self.root)
        self._lock = threading.RLock()
        self._queued: list[LiveJob] = []
        self._shares: dict[LiveJob, int] = {}  # the running jobs, and how many cores each may keep busy
        self._known: weakref.WeakValueDictionary[str, LiveJob] = weakref.WeakValueDictionary()
        self._nursery: Nursery | None = None
        self._keep_warm, self._closed = keep_warm, False
        _engines.add(self)

    def submit(self, spec: SpecSource, base: Location | None = None, plugins: Sequence[object] = ()) -> Job:
        """Check a job and queue it. Raises SpecError, having written nothing, if it cannot run.

        Args:
            spec: A dict, a JobSpec, or the path of a job file.
            base: The folder that the job's paths are relative to. An untrusted job can name no file outside it.
            plugins: Hook implementations for this job alone.
        """
        self._check_open()
        folder, policy, feed = None if base is None else Path(base).resolve(), self._new_policy(), Feed()
        plan = make_plan(spec, base=folder, plugins=[feed, *plugins, *self._plugins], policy=policy)
        try:
            self.limits.impose(plan, policy, self._cores)
        except SpecError:
            plan.close()
            raise
        with self._lock:  # so that jobs() never sees the directory without its job
            return self._admit(JobRun.new(plan, root=self.root), feed, folder, policy)

    def resume(
        self,
        job: Job | Location,
        base: Location | None = None,
        plugins: Sequence[object] = (),
        set: Mapping[str, Any] | None = None,
    ) -> Job:
        """Queue a run again, to go on from its last checkpoint. Its spec is checked as a new one would be.

        Args:
            job: A job under ``root``, or its id or path.
            base: By default, the one that it was submitted with.
            plugins: This job's own hook implementations, which are not remembered.
            set: Changes to the job, by JSON path, such as ``{"workflow.num_rounds": 10}``.
        """
        self._check_open()
        try:
            earlier = self.job(job.path if isinstance(job, Job) else job)
        except KeyError as error:
            raise SpecError(error.args[0]) from None
        objects = {}
        if isinstance(earlier, LiveJob):
            objects = earlier.objects
            if earlier.stopping:
                earlier.wait(_STOP_SECONDS)
        granted, policy = read_grant(earlier.path, self._new_policy(objects=objects))
        folder, feed = granted if base is None else Path(base).resolve(), Feed()
        run = JobRun.resumed(earlier.path, set, [feed, *plugins, *self._plugins], policy, folder)
        try:
            self.limits.impose(run.plan, policy, self._cores)
        except SpecError:
            run.abandon()
            raise
        with self._lock:
            return self._admit(run, feed, folder, policy)

    def job(self, id: Location) -> Job:
        """The job with this id or path. Raises KeyError unless it is a run directly under ``root``."""
        with contextlib.suppress(OSError, ValueError):
            path = self.root / id if Path(id).name == str(id) else Path(id)
            if (path := path.resolve()).parent == self.root and is_run(path):
                return self._handle(path)
        raise KeyError(f"there is no job {str(id)!r}")

    def jobs(self) -> list[Job]:
        """Every run under ``root``, in order of id, whichever process started it."""
        return [self._handle(path) for path in sorted(self.root.glob("*")) if is_run(path)]

    def close(self, cancel: bool = True, timeout: float | None = None) -> None:
        """Take no more jobs, and wait for the present ones to stop or, without ``cancel``, to finish."""
        with self._lock:
            self._closed = True
            self._retire_nursery()
            unfinished, jobs = [*self._queued, *self._shares], list(self._known.values())
        for job in unfinished if cancel else ():
            job.cancel()
        deadline = None if timeout is None else time.monotonic() + timeout
        for job in jobs:
            job.wait(None if deadline is None else max(deadline - time.monotonic(), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this engine is closed")

    def _handle(self, path: Path) -> Job:
        with self._lock:
            return self._known.get(path.name) or Job(path)

    def _admit(self, run: JobRun, feed: Feed, base: Path | None, policy: Policy) -> Job:
        try:
            self._check_open()
            write_grant(run.directory, base, policy)
        except BaseException:
            run.abandon()
            raise
        job = self._known[run.directory.path.name] = LiveJob(run, feed, policy.objects, self._withdraw, self._release)
        run.core_share = functools.partial(self._shares.get, job)
        self._queued.append(job)
        self._advance()
        return job

    def _withdraw(self, job: LiveJob) -> bool:
        with self._lock:
            if was_queued := job in self._queued:
                self._queued.remove(job)
            return was_queued

    def _release(self, job: LiveJob) -> None:
        with self._lock:
            self._shares.pop(job, None)
            self._advance()
            self._retire_nursery()

    def _retire_nursery(self) -> None:
        if self._nursery is None or self._shares:
            return
        if self._closed or not (self._keep_warm and self._nursery.is_usable):
            self._nursery.close()
            self._nursery = None

    def _give_worker(self, run: JobRun) -> None:
        """Without one, the job starts its own. Only on Linux is it safe to fork once torch is imported."""
        executor = run.plan.executor
        if sys.platform == "linux" and isinstance(executor, LocalExecutor) and executor.workers:
            with contextlib.suppress(OSError):
                self._nursery = self._nursery or Nursery()
                run.spare = self._nursery.fork() if self._nursery.is_usable else None

    def _advance(self) -> None:
        """Fill the free places from the queue, and share the cores out again."""
        starting = self._queued[: self.max_jobs - len(self._shares)]
        del self._queued[: len(starting)]
        runs = {job: job.run for job in (*self._shares, *starting) if job.run is not None}
        wanted = {job: getattr(run.plan.executor, "workers", None) for job, run in runs.items()}
        for job, share in fair_shares(wanted, self._cores).items():
            grew, self._shares[job] = share > self._shares.get(job, share), share
            if grew:
                runs[job].plan.executor.wake()
        for job in starting:
            self._give_worker(runs[job])
            job.start(self.limits.max_seconds)


@atexit.register
def _close_engines() -> None:
    """Jobs' threads are daemons, and must not be inside torch when the interpreter is torn down."""
    for engine in list(_engines):
        with contextlib.suppress(TimeoutError):
            engine.close(timeout=_STOP_SECONDS)


os.register_at_fork(after_in_child=_engines.clear)  # a child has none of their threads


def fair_shares(wanted: Mapping[LiveJob, object], cores: int) -> dict[LiveJob, int]:
    """Equal shares of at least one core. What a job with few workers cannot use goes to the others."""
    needs = {job: workers if isinstance(workers, int) else cores for job, workers in wanted.items()}
    shares: dict[LiveJob, int] = {}
    for job in sorted(needs, key=needs.__getitem__):
        shares[job] = max(1, min(needs[job], cores // (len(needs) - len(shares))))
        cores -= shares[job]
    return shares
