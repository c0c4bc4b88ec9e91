"""What an engine reads from a run directory, and the one file that it adds: ``host.json``."""

import contextlib
import dataclasses
import fcntl
import json
import pkgutil
from pathlib import Path
from typing import Any

import safetensors.torch

from fedctl.jobcode import import_path
from fedctl.model import FLModel
from fedctl.policy import Policy
from fedctl.results import Result
from fedctl.rundir import RunDirectory


def is_run(path: Path) -> bool:
    return not path.is_symlink() and (path / "job.json").is_file() and (path / "history.jsonl").is_file()


def read_record(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(record := json.loads(path.read_bytes()), dict):
            return record
    return {}


def is_held(path: Path) -> bool:
    """Whether any process is running this job, or has it queued."""
    try:
        with (path / "history.jsonl").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def stored_result(path: Path) -> Result:
    weights = path / "model.safetensors"
    model = FLModel(params=safetensors.torch.load_file(weights) if weights.exists() else None)
    return Result(model, [json.loads(line) for line in (path / "history.jsonl").read_bytes().splitlines()], path)


def write_grant(directory: RunDirectory, base: Path | None, policy: Policy) -> None:
    """Record what the host itself gave a job. A resume believes this, and never the spec's own job.json."""
    objects = {place: [name, import_path(own)] for place, (name, own) in policy.objects.items()}
    directory.write_json("host.json", {"base": base and str(base), "objects": objects})


def read_grant(path: Path, policy: Policy) -> tuple[Path | None, Policy]:
    """The job's base, and the policy with those of the host's objects that can be found again by name."""
    grant, objects = read_record(path / "host.json"), dict(policy.objects)
    for place, (name, source) in grant.get("objects", {}).items():
        with contextlib.suppress(ImportError, AttributeError, ValueError):  # planning reports what is missing
            if place not in objects:
                objects[place] = name, pkgutil.resolve_name(source)
    return Path(grant["base"]) if grant.get("base") else None, dataclasses.replace(policy, objects=objects)
