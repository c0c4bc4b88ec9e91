"""Checks that a workflow keeps fedctl's promises."""

import contextlib
import gc
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedctl.document import apply_settings, copied
from fedctl.embedding.job import Job, current_job
from fedctl.errors import JobError
from fedctl.events import Event
from fedctl.failures import CRASHED
from fedctl.hookspecs import hookimpl
from fedctl.plan import make_plan
from fedctl.testing.trials import SMALL_JOB, Bench, CheckError, Trace, run_checks

_LEAK_ROUNDS = 60


def check_workflow(
    workflow: Any, *, skip: Sequence[str] = (), timeout: float = 120, plugins: Sequence[object] = (), **sections: Any
) -> list[str]:
    """Run a workflow on a small job, in several ways. Raises ``CheckError``, or returns the checks that it passed.

    "workers": the same bits in this process and with two workers. "dropouts": it finishes when tasks are lost.
    "resume": cancelled early, midway and late, it resumes to the same bits; only if it is ``resumable``.
    "leaks": it holds no more tensors as rounds pass, and none after the job; only if the job has a model.

    Args:
        workflow: As in a job: a name, a class, or a dict with a ``type``.
        skip: The names of checks to leave out.
        timeout: The seconds after which one job counts as hung.
        plugins: Hook implementations for every job.
        sections: Parts of the job, such as ``trainer``, to use in place of the defaults.
    """
    checks = _Checks({**SMALL_JOB, **sections, "workflow": workflow}, plugins)
    named = {"workers": checks.workers, "dropouts": checks.dropouts, "resume": checks.resume, "leaks": checks.leaks}
    return run_checks(named, skip, timeout, plugins)


class _Checks:
    def __init__(self, spec: dict[str, Any], plugins: Sequence[object]) -> None:
        self._spec = spec
        self._trace: Trace | None = None
        with contextlib.closing(make_plan(spec, plugins=plugins)) as plan:
            self._resumable, self._options = plan.workflow.resumable, plan.document["workflow"]

    def _changed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        spec: dict[str, Any] = copied(self._spec, [])
        apply_settings(spec, settings)
        return spec

    def _reference(self, bench: Bench) -> Trace:
        self._trace = self._trace or bench.run("runs", self._spec)
        return self._trace

    def workers(self, bench: Bench) -> bool:
        reference = self._reference(bench)
        if difference := reference.difference(bench.run("workers", self._changed({"executor.workers": 2}))):
            advice = "draw random numbers from self.rng, and use self.now for the time"
            raise CheckError("workers", f"two runs differ: {difference}; {advice}")
        return True

    def dropouts(self, bench: Bench) -> bool:
        self._reference(bench)
        survived = False
        for seed, dropout in enumerate((0.2, 0.4, 0.6)):
            job = bench.engine.submit(self._changed({"seed": seed, "clients.dropout": dropout}))
            try:
                bench.finish("dropouts", job)
            except CheckError as error:
                # Giving up on purpose is right once too little comes back, but not at the first loss.
                gave_up = job.status == "failed" and not error.args[1].startswith(CRASHED)
                if not (gave_up and (survived or not _tasks(job)["results"])):
                    raise
            else:
                survived |= _tasks(job)["lost"] > 0
        return survived

    def resume(self, bench: Bench) -> bool:
        reference = self._reference(bench)
        if not self._resumable:
            return False
        total = len(reference.history)
        for rounds in sorted({1, total // 2, total - 1} - {0, -1}):
            job = bench.engine.submit(self._changed({"checkpoint.every_seconds": 0}), plugins=[_CancelAfter(rounds)])
            with contextlib.suppress(JobError):
                job.result(bench.timeout)
            if difference := reference.difference(bench.finish("resume", bench.engine.resume(job))):
                advice = "keep what is carried between rounds in self.state, and send tasks inside rounds()"
                message = f"a run resumed after {rounds} rounds differs from an unbroken one: {difference}; {advice}"
                raise CheckError("resume", message)
        return True

    def leaks(self, bench: Bench) -> bool:
        models = self._reference(bench).tensors()
        first = next(iter(models), "").rpartition(" of ")[2]
        size = sum(tensor.nbytes for key, tensor in models.items() if key.endswith(f" of {first}"))
        if not size:
            return False
        has_rounds = "num_rounds" in self._options
        total = _LEAK_ROUNDS if has_rounds else len(self._reference(bench).history)
        gauge = _Gauge(total // 3, total)
        gc.freeze()  # hides all older objects from the counts
        try:
            bench.run("leaks", self._changed({"workflow.num_rounds": total} if has_rounds else {}), gauge)
            left = _tensor_bytes() / size
        finally:
            gc.unfreeze()
        # The models in flight come and go, so only steady growth counts.
        rounds = total - total // 3
        if len(gauge.readings) == 2 and (grown := (gauge.readings[1] - gauge.readings[0]) / size) > max(rounds / 2, 12):
            raise CheckError("leaks", f"the tensors held grew by {grown:.0f} models in {rounds} rounds")
        if left >= 1:
            raise CheckError("leaks", f"{left:.0f} models' worth of tensors outlived the job")
        return True


def _tasks(job: Job) -> Any:
    """A confidential job does not tell, so it counts as having had neither."""
    return json.loads((job.path / "summary.json").read_bytes())["tasks"] or {"results": 0, "lost": 0}


class _CancelAfter:
    def __init__(self, rounds: int) -> None:
        self._left = rounds

    @hookimpl
    def on_event(self, event: Event) -> None:
        self._left -= event.type == "round_ended"
        if not self._left and (job := current_job()) is not None:
            job.cancel()


class _Gauge:
    def __init__(self, *rounds: int) -> None:
        self._rounds, self._done = rounds, 0
        self.readings: list[int] = []

    @hookimpl
    def on_event(self, event: Event) -> None:
        if event.type == "round_ended":
            self._done += 1
            if self._done in self._rounds:
                self.readings.append(_tensor_bytes())


def _tensor_bytes() -> int:
    """The memory of all the plain tensors that this process can still reach."""
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) is Tensor)
    storages = (tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())
