"""The checks that keep a resume from overwriting finished work, or from going on with other data."""

import contextlib
import json
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fedctl.checkpoint_folder import Checkpoint
from fedctl.document import read_document
from fedctl.errors import Problem, SpecError
from fedctl.tasks import Setup


def edition_of(run: Path) -> dict[str, int]:
    """The setting that keeps a stored run's results as they were. Release 0.1.0 wrote no edition."""
    stored = read_document(run / "job.json")
    return {"edition": 1} if isinstance(stored, dict) and "edition" not in stored else {}


def check_may_restart(run: Path, damaged: Collection[int], faults: list[str]) -> None:
    """With no usable checkpoint a run starts again, and overwrites its files. Only one that never got far may.

    ``damaged`` holds the numbers of the checkpoints that are there, and ``faults`` what is wrong with them.
    """
    has_models = any(run.glob("*.safetensors")) or any(run.glob("models/*.safetensors"))
    if not has_models and not (run / "history.jsonl").stat().st_size:
        return
    if not _ended_early(run, damaged):
        cause = "; ".join(faults) or f"{run / 'checkpoint'} is missing, empty or unreadable"
        raise SpecError(
            f"{cause}, and starting again would overwrite this run's history and models. Restore its checkpoint "
            f"folder, or start a new run with: fedctl run {shlex.quote(str(run / 'job.json'))}"
        )


def _ended_early(run: Path, damaged: Collection[int]) -> bool:
    """Whether its events show that it never completed, and never had any checkpoint but the damaged one."""
    began = False
    checkpoints: set[int] = set()
    for event in _events(run, "job_started", "job_resumed", "checkpoint_written", "job_ended"):
        match event:
            case {"event": "job_started"}:
                began = True
            case {"event": "job_resumed", "rounds": 0}:
                checkpoints.clear()
            case {"event": "job_resumed" | "checkpoint_written", "rounds": int(rounds)}:
                checkpoints.add(rounds)
            case {"status": "completed", "rounds": rounds} if rounds:
                return False
    return began and checkpoints <= set(damaged)


def check_same_data(run: Path, checkpoint: Checkpoint, setup: Setup) -> None:
    if _has_data_changed(run, checkpoint.head.data_fingerprint, setup):
        message = "is not what it was when the checkpoint was written. Put it back, or go on with the new data"
        raise SpecError([Problem("data", f"{message}: --set checkpoint.accept_changed_data=true")])


def _has_data_changed(run: Path, fingerprint: str | None, setup: Setup) -> bool:
    if fingerprint is not None:
        return setup.data_fingerprint not in (None, fingerprint)
    # Release 0.1.0 kept no fingerprint, but its events count the first clients' examples of each class.
    counts = [event.get("label_counts") for event in _events(run, "data_partitioned")]
    return bool(counts and setup.label_counts) and counts[-1] != setup.label_counts


def _events(run: Path, *names: str) -> Iterator[dict[str, Any]]:
    """Those of some types. Most lines are about tasks, and are not worth parsing."""
    beginnings = tuple(f'{{"event":"{name}"'.encode() for name in names)
    with contextlib.suppress(FileNotFoundError), (run / "events.jsonl").open("rb") as lines:
        for line in lines:
            if line.startswith(beginnings):
                with contextlib.suppress(ValueError, RecursionError):
                    yield json.loads(line)
