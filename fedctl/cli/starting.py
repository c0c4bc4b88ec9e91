"""``fedctl init``."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from fedctl.errors import SpecError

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


def init(directory: Annotated[Path, typer.Argument(help="Where to write it.", metavar="DIR")]) -> None:
    """Write a working job to start from."""
    from fedctl.catalogue import Catalogue

    documents = {"job.json": STARTER_JOB, "job.schema.json": Catalogue().schema()}
    write_new_files(directory, {name: json.dumps(value, indent=2) + "\n" for name, value in documents.items()})
    typer.echo(f"wrote {directory / 'job.json'}; to run it: fedctl run {shlex.quote(str(directory / 'job.json'))}")


def write_new_files(directory: Path, files: Mapping[str, str]) -> None:
    """Writes none of them if any exists."""
    if existing := [str(directory / name) for name in files if (directory / name).exists()]:
        raise SpecError(f"will not overwrite {', '.join(existing)}")
    try:
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SpecError(f"cannot write to {directory}: {error.strerror}") from None
