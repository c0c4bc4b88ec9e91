"""The command. It is loaded at every start of the CLI, so the real work is imported late."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run directories, finished or still running.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The page. Default: report.html, in DIR for one run, or here for several."),
    ] = None,
) -> None:
    """Write one self-contained HTML page about some runs."""
    from fedctl_plugins.report.page import write_report

    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, output)
    typer.echo(output)
