"""Running a job from Python."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedctl.local.process import WorkerProcess

if TYPE_CHECKING:
    from fedctl.jobrun import JobRun
    from fedctl.plan import SpecSource
    from fedctl.results import Result


def run(
    spec: SpecSource,
    output: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | None = None,
    plugins: Sequence[object] = (),
) -> Result:
    """Run a job to its end, on the calling thread.

    Args:
        spec: A job file, a dict or a JobSpec.
        output: A new or empty directory for the run; by default, a new one under ``runs``.
        set: Changes to the job, by JSON path, such as ``{"workflow.num_rounds": 10}``.
        plugins: Hook implementations, beside those that the job lists.

    Raises:
        SpecError: The job cannot run as written.
        JobError: The job failed.
    """
    with opened(lambda: new_run(spec, output, set, plugins)) as job:
        return job.execute()


def resume(
    path: str | os.PathLike[str], set: Mapping[str, Any] | None = None, plugins: Sequence[object] = ()
) -> Result:
    """Continue a run from its newest whole checkpoint. The other arguments and the errors are those of ``run``."""
    with opened(lambda: resumed_run(path, set, plugins)) as job:
        return job.execute()


def new_run(
    spec: SpecSource, output: str | os.PathLike[str] | None, set: Mapping[str, Any] | None, plugins: Sequence[object]
) -> JobRun:
    from fedctl.jobrun import JobRun
    from fedctl.plan import make_plan

    return JobRun.new(make_plan(spec, set, plugins=plugins), None if output is None else Path(output))


def resumed_run(path: str | os.PathLike[str], set: Mapping[str, Any] | None, plugins: Sequence[object]) -> JobRun:
    from fedctl.jobrun import JobRun

    return JobRun.resumed(Path(path), set, plugins)


@contextlib.contextmanager
def opened(prepare: Callable[[], JobRun]) -> Iterator[JobRun]:
    """While this process has torch yet to import, a worker started first imports it at the same time."""
    spare = None if "torch" in sys.modules else WorkerProcess()
    try:
        job = prepare()
        job.spare = spare
        yield job
    finally:
        if spare is not None:
            spare.close()
