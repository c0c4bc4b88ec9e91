"""The hooks. An implementation names only the arguments that it wants, and gives none of them a default.

The engine's own behaviour is the last implementation of the first five. Return a value to replace it, return None to
let it run, or use ``@hookimpl(wrapper=True)`` to wrap it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fedctl.aggregation import Aggregator
    from fedctl.controller import ModelController
    from fedctl.events import Event
    from fedctl.model import FLModel
    from fedctl.registry import Registry

hookspec = pluggy.HookspecMarker("fedctl")
hookimpl = pluggy.HookimplMarker("fedctl")


@hookspec(firstresult=True)
def load_model(controller: ModelController, name: str | None) -> FLModel | None:
    """Supply an initial model. After a resume, the checkpointed model is used instead."""


@hookspec(firstresult=True)
def sample_clients(
    controller: ModelController, num_clients: int | None, among: Sequence[str] | None
) -> list[str] | None:
    """Choose clients, by name."""


@hookspec(firstresult=True)
def send_model_and_wait(
    controller: ModelController,
    task_name: str,
    data: FLModel,
    targets: Sequence[str],
    min_responses: int | None,
    timeout: float,
    aggregator: Aggregator | None,
) -> list[FLModel] | None:
    """Run a task on clients and return their good results.

    A wrapper gets them whole, and may drop or replace any. One that only looks should name ``aggregator``: results
    are then folded in as they arrive, which saves their memory, and it gets them without params.
    """


@hookspec(firstresult=True)
def save_model(controller: ModelController, model: FLModel, name: str | None) -> bool | None:
    """Store a model. Return True to keep it out of the run directory; it is evaluated and checkpointed regardless."""


@hookspec(firstresult=True)
def cleanup_memory(controller: ModelController) -> bool | None:
    """Give unused memory back to the system."""


@hookspec
def register(registry: Registry) -> None:
    """Offer components, with ``registry.add(kind, name, target)``."""


@hookspec
def before_send(controller: ModelController, task_name: str, client: str, model: FLModel) -> None:
    """See every task before it leaves. ``model`` is that client's own copy, and may be changed in place."""


@hookspec
def after_receive(controller: ModelController, task_name: str, result: FLModel) -> None:
    """See every task's end before the workflow does. ``result`` may be changed in place, or may hold an ``error``."""


@hookspec
def on_event(event: Event) -> None:
    """See every event of the job, on the job's thread. An exception here is logged and does not fail the job."""
