"""Takes a running job's state between rounds, and puts it back. ``checkpoint_format`` lists what is kept."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fedctl.checkpoint_format import Contents, StoredTask, refused_if_invalid
from fedctl.client_config import PATH_NAME
from fedctl.document import differences
from fedctl.errors import JobError, Problem, SpecError
from fedctl.exchange import Batch
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.scheduler import InFlight, Scheduler
from fedctl.values import freeze

if TYPE_CHECKING:
    from fedctl.checkpoint_folder import Checkpoint
    from fedctl.session import Session

_TASK_FIELDS = tuple(StoredTask.model_fields)
_FIXED_SECTIONS = ("edition", "seed", "workflow", "model", "data")
_MAY_CHANGE = re.compile(
    r"workflow\.(num_rounds|memory_gc_rounds)|model\.weights"
    rf"|(model|data)\.{PATH_NAME}(\..*)?"  # on another machine, say
)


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

    def tasks_ended(self) -> dict[int, int]:
        """By client. Only the end of a task changes its client's state."""
        ended = dict(self.task_counts)
        for task, _ in self.tasks:
            ended[task.index] -= 1
        return ended

    def to_value(self) -> dict[str, Any]:
        """The slow half, for the writer's thread."""
        assert self.job is not None
        job = self.job
        models = {id(task.model): task.model for task, _ in self.tasks}
        model_numbers = {key: number for number, key in enumerate(models)}
        counts = [np.fromiter(row, np.int64) for row in (self.task_counts, self.task_counts.values())]
        return {
            **job,
            "layout": job["layout"].to_json(),
            "saved": [[name, model.to_value()] for name, model in job["saved"].items()],
            "best_model": job["best_model"] and job["best_model"].to_value(),
            "unread": [[_fields(task), result.to_value()] for task, result in job["unread"]],
            "task_models": [model.to_value() for model in models.values()],
            "cohorts": list({id(cohort): cohort for _, cohort in self.tasks if cohort is not None}.values()),
            "tasks": [[_fields(task), model_numbers[id(task.model)]] for task, _ in self.tasks],
            "task_counts": torch.from_numpy(np.stack(counts)),
        }


def _fields(task: InFlight) -> dict[str, Any]:
    return {name: getattr(task, name) for name in _TASK_FIELDS}


def _fixed_part(document: Mapping[str, Any]) -> dict[str, Any]:
    clients = {key: document["clients"][key] for key in ("count", "names")}
    return {**{key: document[key] for key in _FIXED_SECTIONS}, "clients": clients}


def capture(session: Session, document: Mapping[str, Any] | None) -> Capture:
    """``document`` is the job's resolved spec, or None if only its models are wanted."""
    shelf, scheduler, exchange, progress = session.shelf, session.scheduler, session.exchange, session.progress
    taken = Capture(shelf.files(), shelf.best.params if shelf.best else None)
    if document is None:
        return taken
    if exchange.has_callbacks():
        raise JobError("a resumable workflow cannot leave callbacks pending between rounds; use receive()")
    taken.job = {
        "spec": _fixed_part(document),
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
        "wall_clock": scheduler.executor.wall_clock,
        "lanes": scheduler.rule.lanes,
        "conditions": scheduler.conditions.capture(),
        "tally": dataclasses.asdict(exchange.tally),
        "needed": {number: batch.needed for number, batch in exchange.batches.items()},
        "unread": [(task, result.snapshot()) for task, result in exchange.unread],
    }
    taken.tasks = [(task, task.cohort) for task in scheduler.tasks.values()]
    taken.states, taken.task_counts = dict(scheduler.states), dict(scheduler.task_counts)
    return taken


def check_same_job(checkpoint: Checkpoint, document: Mapping[str, Any]) -> None:
    """Refuse to carry a checkpoint over into a different job."""
    with refused_if_invalid(checkpoint.path):
        stored = {"edition": 1, **checkpoint.head.spec}  # release 0.1.0 wrote none
        changes = dict(differences(stored, _fixed_part(document)))
    if changed := [path for path in changes if not _MAY_CHANGE.fullmatch(path)]:
        raise SpecError(Problem(path, f"cannot change on resume: it {changes[path]}") for path in changed)
    rounds, done = document["workflow"].get("num_rounds"), checkpoint.head.done[-1]
    if "workflow.num_rounds" in changes and isinstance(rounds, int) and rounds < done:
        raise SpecError([Problem("workflow.num_rounds", f"is {rounds}, but the run has already done {done}")])


def restore(session: Session, checkpoint: Checkpoint) -> None:
    """Raises SpecError, before any file has changed, if the checkpoint does not fit the session."""
    shelf, exchange, progress = session.shelf, session.exchange, session.progress
    checkpoint.contents.allocator = session.scheduler.executor.allocator
    with refused_if_invalid(checkpoint.path):
        saved = Contents.model_validate(checkpoint.contents.whole())
        if saved.layout != shelf.reference.layout.to_json():
            raise SpecError([Problem("model", "cannot change on resume: its tensors are not those of the checkpoint")])
        if saved.wall_clock != session.scheduler.executor.wall_clock and (checkpoint.states or saved.tasks):
            message = "clients' states and tasks in flight cannot pass between a simulation and real sites"
            raise SpecError([Problem("executor", f"cannot change on resume: {message}")])
        session.controller.state = saved.state
        for name, model in saved.saved:
            shelf.restore(FLModel.from_value(model), name)
        shelf.for_disk = saved.for_disk
        shelf.best = None if saved.best_model is None else FLModel.from_value(saved.best_model)
        progress.goals.best, progress.goals.seen = dict(saved.best) if saved.best else None, saved.seen
        exchange.tally = saved.tally
        exchange.unread.extend((InFlight(**dict(t), model=FLModel()), FLModel.from_value(r)) for t, r in saved.unread)
        exchange.batches = {number: Batch(needed, None) for number, needed in saved.needed.items()}
        for task, _ in saved.tasks:
            exchange.batches[task.batch].open[task.id] = None
        _restore_scheduler(session.scheduler, saved, checkpoint.states)
    session.events.started = time.monotonic() - saved.elapsed
    progress.resume_at(saved.done, saved.scored, saved.rng, saved.history_lines)


def _restore_scheduler(scheduler: Scheduler, saved: Contents, states: dict[int, bytes]) -> None:
    scheduler.set_clock(saved.now)
    scheduler.next_id = saved.next_id
    scheduler.conditions.restore(saved.conditions)
    if scheduler.rule.size > 1:
        scheduler.rule = dataclasses.replace(scheduler.rule, lanes=saved.lanes)
    scheduler.states, scheduler.task_counts = states, dict(zip(*saved.task_counts.tolist(), strict=True))
    if not scheduler.task_counts.keys() >= {*states, *(task.index for task, _ in saved.tasks)}:
        raise ValueError("it has a state or a task for a client that was never sent one")
    models = [FLModel.from_value(model) for model in saved.task_models]
    # Where tasks run singly there is no shape to keep, and they are started afresh.
    cohorts = saved.cohorts if scheduler.rule.size > 1 else []
    cohort_of = {member[0]: members for members in cohorts for member in members}
    for task, model in saved.tasks:
        scheduler.admit(InFlight(**dict(task), model=models[model], cohort=cohort_of.get(task.id)))
    for members in cohorts:
        scheduler.submit(members)
