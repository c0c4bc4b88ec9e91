"""Shows a job's progress: a live bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from fedctl.hookspecs import hookimpl

if TYPE_CHECKING:
    from rich.progress import Progress

    from fedctl.events import Event

_LINES_IN_FULL = 100
_SECONDS_BETWEEN_LINES = 1.0


@contextlib.contextmanager
def output_kept_for_json(wanted: bool) -> Iterator[TextIO]:
    """Standard output for the summary. With --json, whatever trainers and workflows print goes to standard error."""
    if not wanted:
        yield sys.stdout
        return
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)
        yield out


def format_metrics(metrics: Mapping[str, Any]) -> str:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    return "  ".join(f"{name} {value:.4g}" for name, value in numbers.items())


def describe_run(summary: Mapping[str, Any]) -> str:
    rounds, tasks = summary["rounds"], summary["tasks"]
    lines = [f"{summary['status']}: {rounds} round{'s' * (rounds != 1)} in {summary['elapsed']:.1f} s"]
    if metrics := format_metrics(summary["metrics"]):
        lines.append(f"metrics: {metrics}")
    if tasks and (tasks["failed"] or tasks["lost"]):
        lines.append(f"tasks: {tasks['results']} gave results, {tasks['failed']} failed, {tasks['lost']} were lost")
    if summary["model"]:
        lines.append(f"model: {summary['model']}")
    if best := summary["best"]:
        lines.append(f"best: round {best['round']}, {format_metrics({best['metric']: best['value']})}")
    lines.append(f"run: {summary['path']}")
    if summary["status"] != "completed" and summary["resumable"] and rounds:
        lines.append(f"to continue: fedctl resume {shlex.quote(summary['path'])}")
    return "\n".join(lines)


class Display:
    """When ``quiet``, it shows only warnings."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: Progress | None = None
        self._rounds, self._last_line = 0, 0.0

    @hookimpl
    def on_event(self, event: Event) -> None:
        if event.level == "debug":
            return
        if event.level != "info":
            where = f"{event.data['client']}: " if event.data.get("client") else ""
            print(f"{event.level}: {where}{event.data.get('message') or event.data.get('error')}", file=sys.stderr)
        elif self._quiet:
            return
        elif event.type == "job_started" and sys.stdout.isatty():
            self._start_bar(event.data["spec"]["workflow"].get("num_rounds"))
        elif event.type == "job_resumed":
            self._rounds = event.data["rounds"]
            print(f"resuming after {self._rounds} rounds", flush=True)
        elif event.type == "round_ended":
            self._show_round(event)
        elif "message" in event.data:
            print(event.data["message"], flush=True)

    def _start_bar(self, total: object) -> None:
        from rich import progress

        self._bar = progress.Progress(
            "round",
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}", markup=False),
            refresh_per_second=5,
        )
        self._task = self._bar.add_task("starting", total=total if isinstance(total, int) else None)
        self._bar.start()

    def _show_round(self, event: Event) -> None:
        self._rounds += 1
        if self._bar is not None:
            self._bar.update(self._task, completed=self._rounds, description=format_metrics(event.data["metrics"]))
        elif self._rounds <= _LINES_IN_FULL or event.elapsed - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = event.elapsed
            print(f"round {event.round}  {format_metrics(event.data['metrics'])}".rstrip(), flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
