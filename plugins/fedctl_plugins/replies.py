"""What the built-in workflows make of their clients' replies: which ones count, and whether enough came."""

from collections.abc import Collection, Sequence
from typing import Any

from fedctl import FLModel, JobError, ModelController

_MOST_WASTED_ROUNDS = 10


def has_update(result: FLModel) -> bool:
    """False for a task that was lost or skipped, and for a client without data."""
    return result.error is None and bool(result.num_samples)


def require_params(task_name: str, result: FLModel) -> None:
    """A ``check_reply`` for workflows that can do nothing with a training that gives no model."""
    if task_name == "train" and result.num_samples and result.params is None:
        raise ValueError("its reply has no params, which this workflow needs")


def check_quorum(min_responses: int | None, num_clients: int | None) -> None:
    """For a workflow's constructor."""
    if min_responses and num_clients and min_responses > num_clients:
        raise ValueError(f"min_responses is {min_responses}, but a round has {num_clients} clients")


def require_quorum(
    round_: int, min_responses: int | None, asked: Sequence[str], replied: Collection[str | None]
) -> None:
    if len(replied) < (min_responses or 0):
        missing = sorted(set(asked).difference(replied))
        reason = f"none came from {missing}" if missing else f"only {list(asked)} could be asked"
        raise JobError(f"round {round_} fell short of {min_responses} results; {reason}")


def require_progress(workflow: ModelController, num_rounds: int, aggregator: Any, results: Sequence[FLModel]) -> None:
    """An aggregator that has too few models leaves the round's work unused. That must not go on."""
    models, needed = sum(bool(result.num_samples) for result in results), getattr(aggregator, "min_results", 1)
    wasted = workflow.state.pop("wasted_rounds", 0) + 1
    if 0 < models < needed:
        workflow.state["wasted_rounds"] = wasted
        if wasted >= min(num_rounds, _MOST_WASTED_ROUNDS):
            raise JobError(f"the aggregator needs {needed} models, but had fewer in each of the last {wasted} rounds")
