"""What a training script calls to take part in a job. The names are those of NVIDIA FLARE's client API.

The job's ``script`` trainer runs it, once for each client.
"""

from enum import StrEnum
from typing import Any

from fedctl.client.link import current_link
from fedctl.model import FLModel, ParamsType
from fedctl.participant import Client

__all__ = [
    "AnalyticsDataType", "FLModel", "ParamsType", "get_client", "get_job_id", "get_site_name", "get_task_name", "init",
    "is_evaluate", "is_running", "is_submit_model", "is_train", "log", "receive", "send", "shutdown", "system_info",
]  # fmt: skip


class AnalyticsDataType(StrEnum):
    SCALAR = "SCALAR"
    SCALARS = "SCALARS"
    METRIC = "METRIC"
    METRICS = "METRICS"
    PARAMETER = "PARAMETER"
    PARAMETERS = "PARAMETERS"
    TEXT = "TEXT"


def init(rank: str | int | None = None) -> None:
    """Check that a job is running this script. A script is one process, so ``rank`` can only be 0."""
    current_link()
    if rank not in (None, 0, "0"):
        raise ValueError(f"a script runs as one process, so its rank is 0, not {rank!r}")


def is_running() -> bool:
    """Wait until there is a task (True) or the job is over (False)."""
    return current_link().await_task()


def receive(timeout: float | None = None) -> FLModel | None:
    """The task's model, the same one until it is answered, or None once the job is over.

    A script is paused between its turns, so no time passes for it and ``timeout`` never runs out.
    """
    link = current_link()
    return link.received if link.await_task() else None


def send(model: FLModel, clear_cache: bool = True) -> None:
    """Answer the task. ``clear_cache`` drops the params of this model and of the received one, to free their memory."""
    link = current_link()
    received = link.received
    link.answer(model)
    if clear_cache and received is not None:
        for spent in (model, received):
            spent.params = spent.optimizer_params = None


def get_task_name() -> str | None:
    """The name of the task last received."""
    return current_link().task_name


def is_train() -> bool:
    return get_task_name() == "train"


def is_evaluate() -> bool:
    return get_task_name() in ("evaluate", "validate")


def is_submit_model() -> bool:
    return get_task_name() == "submit_model"


def get_client() -> Client:
    """The client as any trainer sees it, with its ``data``, ``config`` and ``state``. Ask again in each turn."""
    return current_link().client


def get_site_name() -> str:
    return get_client().name


def get_job_id() -> str:
    """The job's ``name``."""
    return get_client().job.name


def system_info() -> dict[str, str]:
    return {"site_name": get_site_name(), "job_id": get_job_id()}


def log(key: str, value: Any, data_type: AnalyticsDataType | str | None = None, **details: Any) -> None:
    """Add a line to the job's events. Figures for the history go in the ``metrics`` of ``send``."""
    get_client().log(" ".join(f"{name}={item}" for name, item in {key: value, **details}.items()))


def shutdown() -> None:
    """Take no more tasks: ``is_running()`` is False from here on."""
    current_link().leave()
