"""``fedctl run`` and ``fedctl resume``."""

from __future__ import annotations

import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedctl.document import parse_settings
from fedctl.errors import JobCancelledError

if TYPE_CHECKING:
    from fedctl.jobrun import JobRun

JobFile = Annotated[Path, typer.Argument(help="The job file.", metavar="JOB")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Change the job, as in workflow.alpha=0.5.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only the summary, as one line of JSON.")]


def run(
    job: JobFile,
    settings: Settings = None,
    output: Annotated[Path | None, typer.Option(help="A new directory for the run; by default, under ./runs.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a job."""
    from fedctl.api import new_run

    changes = parse_settings(settings or [])
    _carry_out(lambda plugins: new_run(job, output, changes, plugins), as_json)


def resume(
    directory: Annotated[Path, typer.Argument(help="The run directory.", metavar="DIR")],
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Continue a run from its last checkpoint."""
    from fedctl.api import resumed_run

    changes = parse_settings(settings or [])
    _carry_out(lambda plugins: resumed_run(directory, changes, plugins), as_json)


def _carry_out(prepare: Callable[[list[object]], JobRun], as_json: bool) -> None:
    from fedctl.api import opened
    from fedctl.cli.display import Display, describe_run, output_kept_for_json

    with output_kept_for_json(as_json) as out:
        display = Display(quiet=as_json)
        with opened(lambda: prepare([display])) as job:
            _stop_on_signals(job)
            try:
                job.execute()
            except KeyboardInterrupt:
                raise JobCancelledError from None
            finally:
                display.close()
                if job.summary is not None:
                    model = job.directory.path / "model.safetensors"
                    summary: dict[str, Any] = {
                        **job.summary,
                        "path": str(job.directory.path),
                        "model": str(model) if model.exists() else None,
                    }
                    print(json.dumps(summary) if as_json else describe_run(summary), file=out, flush=True)


def _stop_on_signals(job: JobRun) -> None:
    def stop(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # the checkpoint is being written
        job.cancel()
        if job.in_user_code:
            raise KeyboardInterrupt  # it may be stuck, and never look at the flag

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
