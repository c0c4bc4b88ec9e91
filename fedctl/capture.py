"""Takes a running job's state between rounds, and puts it back. The keys written here are checkpoint format 1."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedctl.document import differences
from fedctl.errors import JobError, Problem, SpecError
from fedctl.exchange import Batch, Tally
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.scheduler import InFlight
from fedctl.values import freeze

if TYPE_CHECKING:
    from fedctl.session import Session

_TASK_FIELDS = ("id", "task_name", "client", "index", "round", "sent", "due", "delay", "seed", "batch", "lost")
_FIXED_SECTIONS = ("seed", "workflow", "model", "data")
_MAY_CHANGE = ("workflow.num_rounds", "workflow.memory_gc_rounds", "model.weights", "data.path", "data.test_path")


@dataclass
class Capture:
    """Cheap to take, and safe from all that the job does afterwards. Without ``job`` it holds only models."""

    models: dict[str | None, Params]
    best: Params | None
    job: dict[str, Any] | None = None
    tasks: list[tuple[InFlight, Any]] = dataclasses.field(default_factory=list)
    states: dict[int, bytes] = dataclasses.field(default_factory=dict)
    task_counts: dict[int, int] = dataclasses.field(default_factory=dict)

    def bytes_in_flight(self) -> int:
        sent = (task.model.params for task, _ in self.tasks)
        return sum({params.version: params.nbytes for params in sent if params is not None}.values())

    def to_value(self) -> dict[str, Any]:
        """The slow half, for the writer's thread."""
        assert self.job is not None
        job = self.job
        models = {id(task.model): task.model for task, _ in self.tasks}
        cohorts = {id(cohort): cohort for _, cohort in self.tasks if cohort is not None}
        model_numbers, cohort_numbers = ({key: i for i, key in enumerate(table)} for table in (models, cohorts))
        return {
            **job,
            "layout": job["layout"].to_json(),
            "saved": [[name, model.to_value()] for name, model in job["saved"].items()],
            "best_model": job["best_model"] and job["best_model"].to_value(),
            "unread": [[_fields(task), result.to_value()] for task, result in job["unread"]],
            "task_models": [model.to_value() for model in models.values()],
            "cohorts": list(cohorts.values()),
            "tasks": [
                [_fields(task), model_numbers[id(task.model)], cohort_numbers.get(id(cohort))]
                for task, cohort in self.tasks
            ],
            "task_counts": torch.tensor([list(self.task_counts), list(self.task_counts.values())], dtype=torch.int64),
            "state_sizes": [[client, len(state)] for client, state in self.states.items()],
            "states": torch.from_numpy(np.frombuffer(bytearray().join(self.states.values()), dtype=np.uint8)),
        }


def _fields(task: InFlight) -> dict[str, Any]:
    return {name: getattr(task, name) for name in _TASK_FIELDS}


def capture(session: Session, document: Mapping[str, Any] | None) -> Capture:
    """``document`` is the job's resolved spec, or None if only its models are wanted."""
    shelf, scheduler, exchange, progress = session.shelf, session.scheduler, session.exchange, session.progress
    taken = Capture(shelf.files(), shelf.best.params if shelf.best else None)
    if document is None:
        return taken
    if exchange.has_callbacks():
        raise JobError("a resumable workflow cannot leave callbacks pending between rounds; use receive()")
    taken.job = {
        "spec": document,
        "layout": shelf.reference.layout,
        "state": freeze(session.controller.state, "self.state"),
        "rng": session.rng.bit_generator.state,
        "saved": dict(shelf.saved),
        "for_disk": list(shelf.for_disk),
        "best_model": shelf.best,
        "best": progress.goals.best,
        "seen": list(progress.goals.seen),
        "done": list(progress.done),
        "scored": progress.scored,
        "history_lines": progress.history_lines,
        "now": scheduler.now,
        "elapsed": session.events.elapsed,
        "next_id": scheduler.next_id,
        "lanes": scheduler.rule.lanes,
        "conditions": scheduler.conditions.capture(),
        "tally": dict(vars(exchange.tally)),
        "needed": {number: batch.needed for number, batch in exchange.batches.items()},
        "unread": [(task, result.snapshot()) for task, result in exchange.unread],
    }
    taken.tasks = [(task, task.cohort) for task in scheduler.tasks.values()]
    taken.states, taken.task_counts = dict(scheduler.states), dict(scheduler.task_counts)
    return taken


def _may_change(path: str) -> bool:
    return any(f"{path}.".startswith(f"{allowed}.") for allowed in _MAY_CHANGE)


def check_same_job(checkpointed: Mapping[str, Any], document: Mapping[str, Any]) -> None:
    """Refuse to carry a checkpoint over into a different job."""
    old, new = (
        {**{key: spec[key] for key in _FIXED_SECTIONS}, "clients": {k: spec["clients"][k] for k in ("count", "names")}}
        for spec in (checkpointed, document)
    )
    if changed := [problem for problem in differences(old, new) if not _may_change(problem.path)]:
        raise SpecError(Problem(path, f"cannot change on resume: it {message}") for path, message in changed)


def restore(session: Session, saved: dict[str, Any]) -> None:
    shelf, scheduler, exchange, progress = session.shelf, session.scheduler, session.exchange, session.progress
    if saved["layout"] != shelf.reference.layout.to_json():
        raise SpecError([Problem("model", "cannot change on resume: its tensors are not those of the checkpoint")])
    session.controller.state = saved["state"]
    session.events.started = time.monotonic() - saved["elapsed"]
    for name, model in saved["saved"]:
        shelf.restore(FLModel.from_value(model), name)
    shelf.for_disk = set(saved["for_disk"])
    shelf.best = saved["best_model"] and FLModel.from_value(saved["best_model"])
    progress.goals.best, progress.goals.seen = saved["best"], set(saved["seen"])
    progress.resume_at(saved["done"], saved["scored"], saved["rng"], saved["history_lines"])
    exchange.tally = Tally(**saved["tally"])
    exchange.unread.extend((InFlight(**t, model=FLModel()), FLModel.from_value(r)) for t, r in saved["unread"])
    exchange.batches = {number: Batch(needed, None) for number, needed in saved["needed"].items()}
    _restore_scheduler(session, saved)
    for task in scheduler.tasks.values():
        exchange.batches[task.batch].open[task.id] = None


def _restore_scheduler(session: Session, saved: dict[str, Any]) -> None:
    scheduler = session.scheduler
    scheduler.set_clock(saved["now"])
    scheduler.next_id = saved["next_id"]
    scheduler.conditions.restore(saved["conditions"])
    if scheduler.rule.size > 1:
        scheduler.rule = dataclasses.replace(scheduler.rule, lanes=saved["lanes"])
    scheduler.task_counts = dict(zip(*saved["task_counts"].tolist(), strict=True))
    states, start = saved["states"].numpy(), 0
    for client, size in saved["state_sizes"]:
        scheduler.states[client], start = states[start : start + size].tobytes(), start + size
    models = [FLModel.from_value(model) for model in saved["task_models"]]
    # Where tasks run singly there is no shape to keep, and they are started afresh.
    cohorts = saved["cohorts"] if scheduler.rule.size > 1 else []
    for fields, model, cohort in saved["tasks"]:
        members = cohorts[cohort] if cohorts and cohort is not None else None
        scheduler.admit(InFlight(**fields, model=models[model], cohort=members))
    for members in cohorts:
        scheduler.submit(members)
