"""``fedctl validate``, ``schema`` and ``list``."""

import itertools
import json
import textwrap
from typing import Annotated

import typer

from fedctl.cli.running import JobFile, Settings
from fedctl.document import parse_settings
from fedctl.errors import SpecError, suggestion


def validate(job: JobFile, settings: Settings = None) -> None:
    """Check a job without running it or reading its data."""
    from fedctl.plan import make_plan

    plan = make_plan(job, parse_settings(settings or []))
    if plan.import_failures:
        raise SpecError(plan.import_failures)
    typer.echo(f"{job} is valid")


def schema() -> None:
    """Print the JSON Schema of a job, with every installed component."""
    from fedctl.catalogue import Catalogue

    typer.echo(json.dumps(Catalogue().schema(), indent=2))


def list_components(
    kind: Annotated[str | None, typer.Argument(help="Only this kind, such as workflow.")] = None,
) -> None:
    """Show the installed components, their options and where they come from."""
    from fedctl.catalogue import Catalogue
    from fedctl.signatures import REQUIRED

    catalogue = Catalogue()
    if kind is not None and kind not in (kinds := {component.kind for component in catalogue.components}):
        raise SpecError(f"there is no kind {kind!r}{suggestion(kind, kinds)}")
    shown = (component for component in catalogue.components if kind in (None, component.kind))
    for heading, components in itertools.groupby(shown, key=lambda component: component.kind):
        typer.secho(heading, bold=True)
        for component in components:
            typer.echo(f"  {component.name} (from {component.origin})")
            typer.echo(_wrapped(component.summary, 4), nl=bool(component.summary))
            for name, option in component.options.items():
                default = " (required)" if option.default is REQUIRED else f" = {catalogue.default_of(option) or '...'}"
                typer.echo(_wrapped(f"{name}{default}  {option.description}", 6))
        typer.echo()
    for failure in catalogue.failures:
        typer.echo(f"warning: {failure}")


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, 110, initial_indent=" " * indent, subsequent_indent=" " * (indent + 4))
