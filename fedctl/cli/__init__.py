"""The command line. Nothing heavy is imported until a command runs."""

import gc
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from fedctl.cli import inspecting, running, starting
from fedctl.errors import JobCancelledError, JobError, SpecError
from fedctl.failures import no_room_message

FAILED, BAD_SPEC, INTERRUPTED = 1, 2, 130


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fedctl {version('fedctl')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Run federated-learning jobs."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for command in (running.run, running.resume, inspecting.validate, inspecting.schema, starting.init):
        app.command()(command)
    app.command("list")(inspecting.list_components)
    for entry_point in entry_points(group="fedctl.commands"):
        try:
            app.command(entry_point.name)(entry_point.load())
        except Exception as error:
            typer.echo(f"warning: the command {entry_point.name!r} ({entry_point.value}) is broken: {error}", err=True)
    return app


def main() -> None:
    try:
        build_app()(prog_name="fedctl")
    except SpecError as error:
        typer.echo("\n".join(f"error: {problem}" for problem in error.errors), err=True)
        sys.exit(BAD_SPEC)
    except JobCancelledError:
        sys.exit(INTERRUPTED)
    except JobError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(FAILED)
    except OSError as error:
        if (message := no_room_message(error)) is None:
            raise
        typer.echo(f"error: {message}", err=True)
        sys.exit(FAILED)
    finally:
        gc.freeze()  # spares the exit a last collection over all of torch's objects
