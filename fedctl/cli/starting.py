"""``fedctl init``."""

import contextlib
import importlib.resources
import importlib.util
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedctl.errors import SpecError

if TYPE_CHECKING:
    from fedctl.catalogue import Catalogue

STARTER_JOB = {
    "$schema": "./job.schema.json",
    "name": "digits",
    "seed": 0,
    "workflow": {"type": "fedavg", "num_rounds": 20},
    "clients": {"count": 10},
    "model": {"type": "mlp", "sizes": [64, 64, 10]},
    "data": {"type": "digits", "partition": {"type": "dirichlet", "alpha": 1.0}},
    "trainer": {"type": "supervised", "epochs": 2, "batch_size": 16, "optimizer": {"type": "sgd", "lr": 0.3}},
}


def init(
    directory: Annotated[Path, typer.Argument(help="Where to write it.", metavar="DIR")],
    plugin: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also write an installable package with a workflow of this name.")
    ] = None,
) -> None:
    """Write a working job to start from."""
    from fedctl.catalogue import Catalogue

    catalogue, job, files = Catalogue(), STARTER_JOB, {}
    if plugin is not None:
        files = _plugin_files(plugin, catalogue)
        job = {**job, "name": plugin, "workflow": {"type": plugin, "num_rounds": 20}}
    documents = {"job.json": job, "job.schema.json": catalogue.schema()}
    write_new_files(directory, files | {name: json.dumps(value, indent=2) + "\n" for name, value in documents.items()})
    run = f"fedctl run {shlex.quote(str(directory / 'job.json'))}"
    if plugin is None:
        typer.echo(f"wrote {directory / 'job.json'}; to run it: {run}")
    else:
        folder = shlex.quote(str(directory.absolute()))  # pip would take a bare name for a package on PyPI
        typer.echo(f"wrote the plugin {plugin!r}; next:\n  pip install -e {folder}\n  pytest {folder}\n  {run}")


def _plugin_files(name: str, catalogue: "Catalogue") -> dict[str, str]:
    """Also adds the new workflow to the catalogue, so that editors know it before it is installed."""
    from fedctl.catalogue import Described
    from fedctl.resolver import options_of
    from fedctl.signatures import signature_of

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise SpecError(f"a plugin's name is a letter, then letters and digits joined by - or _, but got {name!r}")
    words = re.split("[-_]", name.lower())
    package, distribution = "_".join(["fedctl", *words]), "-".join(["fedctl", *words])
    for component in catalogue.components:
        if (component.kind, component.name) == ("workflow", name):
            raise SpecError(f"{component.origin} already has a workflow named {name!r}; choose another name")
    if importlib.util.find_spec(package) is not None:
        raise SpecError(f"there is already a package named {package}; choose another name")
    workflow = "".join(map(str.capitalize, words)) + "Workflow"
    templates = importlib.resources.files(__package__) / "templates"
    source = f"src/{package}/__init__.py"
    places = {"pyproject.toml": "pyproject.toml", "workflow.py": source, "test.py": f"tests/test_{package}.py"}
    files = {
        place: Template((templates / f"{template}.txt").read_text(encoding="utf-8")).substitute(
            name=name, package=package, distribution=distribution, workflow=workflow
        )
        for template, place in places.items()
    }
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(files[source], namespace)
    summary, options = signature_of(namespace[workflow]).summary, options_of("workflow", namespace[workflow])
    catalogue.components.append(Described("workflow", name, distribution, summary, options))
    return files


def write_new_files(directory: Path, files: Mapping[str, str]) -> None:
    """Writes none if any exists. Leaves none if one cannot be written, so that the command can be repeated."""
    if existing := [str(directory / name) for name in files if (directory / name).exists()]:
        raise SpecError(f"will not overwrite {', '.join(existing)}")
    try:
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        for name in files:
            with contextlib.suppress(OSError):
                (directory / name).unlink()
        raise SpecError(f"cannot write to {directory}: {error.strerror}") from None
