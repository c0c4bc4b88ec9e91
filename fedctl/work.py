"""What a task will cost its client, worked out as it is sent, for delays that go by bytes and steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fedctl.events import EventLog
from fedctl.filtering import FilteredReply
from fedctl.hoststate import borrowed_generators
from fedctl.model import FLModel
from fedctl.participant import Client
from fedctl.plan import Plan
from fedctl.population import Roster
from fedctl.signatures import signature_of
from fedctl.updates import size_of, tensor_bytes


class Work(NamedTuple):
    """One task's cost: the bytes each way, the examples that it visits, and whether it trains on them."""

    bytes_down: int
    bytes_up: int
    examples: int
    trains: bool


class WorkMeter:
    """Foresees a task's work from the job, since the virtual clock needs its end before it has run.

    A reply is taken to hold a model like its task's, and extras like its task's if the workflow wants any.
    """

    def __init__(self, plan: Plan, roster: Roster, events: EventLog) -> None:
        self._workload = plan.workload
        self._wants_extras = bool(plan.workflow.reply_extras)
        self._roster = roster
        self._events = events
        self._reply_sizes: dict[object, int] = {}

    def work_of(self, name: str, client: int, model: FLModel) -> Work:
        sizes = self._roster.num_samples
        size = 0 if sizes is None else int(sizes[client])
        if name == "evaluate":
            return Work(size_of(model), 0, size, trains=False)
        examples = _examples_visited(size, self._trainer_options(client, model.meta.get("trainer")))
        return Work(size_of(model), self._reply_size(model), examples, trains=True)

    def _trainer_options(self, client: int, overrides: object) -> Mapping[str, Any]:
        trainer = self._workload.own_trainers.get(self._roster.names[client], self._workload.trainer)
        options = {name: option.default for name, option in signature_of(trainer.target).options.items()}
        options |= trainer.options
        if isinstance(overrides, Mapping):
            if "epochs" in overrides or "steps" in overrides:  # either takes the place of both
                options |= {"epochs": None, "steps": None}
            options |= overrides
        return options

    def _reply_size(self, model: FLModel) -> int:
        extras = model.extras if self._wants_extras else {}
        key = model.params.layout if model.params else None, tensor_bytes(extras)
        if key not in self._reply_sizes:
            self._reply_sizes[key] = self._filtered_size(FLModel(params=model.params, extras=extras).snapshot())
        return self._reply_sizes[key]

    def _filtered_size(self, reply: FLModel) -> int:
        """The size of a made-up reply, in which every weight has changed, after the job's filters."""
        base, whole = reply.params and reply.params.snapshot(), size_of(reply)
        if not self._workload.filters:
            return whole
        with borrowed_generators():
            stand_in = Client("", 0, {}, torch.device("cpu"), 0, lambda: (None, None), torch.nn.Module)
            stand_in.reseed()
            for flat in reply.params.real_weights(writable=True) if base else ():
                flat.add_(torch.randn(len(flat)).to(flat))
            try:
                filters = [component.build() for component in self._workload.filters]
                return FilteredReply.take_from(reply, base, filters, stand_in).nbytes + size_of(reply)
            except Exception as error:
                message = f"the clock counts uploads as unfiltered, as a filter failed on a made-up update: {error!r}"
                self._events.emit("log", level="warning", message=message)
                return whole


def _examples_visited(size: int, options: Mapping[str, Any]) -> int:
    """In one turn, going by a trainer's options ``epochs``, or ``steps`` and ``batch_size``. Otherwise one pass."""
    epochs, steps, batch_size = (options.get(name) for name in ("epochs", "steps", "batch_size"))
    if size and isinstance(steps, int) and isinstance(batch_size, int) and batch_size > 0:
        passes, more_steps = divmod(max(steps, 0), -(-size // batch_size))
        return passes * size + more_steps * batch_size
    return size * max(epochs, 0) if isinstance(epochs, int) else size
