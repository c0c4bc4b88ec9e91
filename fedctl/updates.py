"""Checks a client's reply before it can touch any state, and measures what travels."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fedctl.metrics import plain
from fedctl.model import FLModel, ParamsType
from fedctl.params import Params

_MAX_WEIGHT = 1e18  # far from overflowing a sum


class BadUpdateError(ValueError):
    """A reply that cannot be used. Its message says why, and needs no traceback."""


def checked_result(reply: object, base: Params | None, default_weight: float = 1) -> FLModel:
    """A private, ``FULL`` copy of a reply to a task that carried ``base``. Raises ValueError for a bad one."""
    if not isinstance(reply, FLModel):
        raise BadUpdateError(f"the trainer returned {type(reply).__name__}, not an FLModel")
    if reply.error:
        raise BadUpdateError(str(reply.error))
    try:
        result = reply.with_params(_full_params(reply, base))
    except (TypeError, ValueError) as error:
        raise BadUpdateError(str(error)) from None
    tables = result.meta, result.extras, result.metrics or {}, result.metric_weights or {}
    if not all(isinstance(table, dict) for table in tables):
        raise BadUpdateError("meta, extras, metrics and metric_weights must be dicts")
    if result.params is not None:
        result.params_type = ParamsType.FULL
    if result.metrics:
        result.metrics = {name: plain(value) for name, value in result.metrics.items()}
        if any(isinstance(value, int) and abs(value) > sys.float_info.max for value in result.metrics.values()):
            raise BadUpdateError("a metric is too large to average")
    if weights := result.metric_weights:
        result.metric_weights = {name: _weight(each, f"metric_weights[{name!r}]") for name, each in weights.items()}
    if result.extras:
        _check_finite(result.extras, "extras")
    if result.optimizer_params is not None:
        _check_finite(result.optimizer_params, "optimizer_params")
    weight = result.meta.get("NUM_STEPS_CURRENT_ROUND") if result.num_samples is None else result.num_samples
    result.num_samples = _weight(default_weight if weight is None else weight, "num_samples")
    result.error = None
    return result


def _weight(given: Any, name: str) -> float:
    weight = given.tolist() if isinstance(given, Tensor | np.generic) else given
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight <= _MAX_WEIGHT:
        raise BadUpdateError(f"{name} must be a number from 0 to {_MAX_WEIGHT:g}, but is {weight!r}")
    return weight


def _check_finite(value: Any, name: str) -> None:
    for path, leaf in _leaves(value, name):
        if isinstance(leaf, Params):
            if key := leaf.non_finite_key():
                raise BadUpdateError(f"{path} holds NaN or infinity at key {key!r}")
        elif not (isinstance(leaf, Tensor) and (leaf.float() if leaf.itemsize == 1 else leaf).isfinite().all()):
            raise BadUpdateError(f"{path} holds NaN or infinity")


def _full_params(reply: FLModel, base: Params | None) -> Params | None:
    if reply.params is None:
        return None
    is_difference = reply.params_type == ParamsType.DIFF
    if is_difference and not base:
        raise ValueError("the reply is a DIFF, but its task carried no model")
    params = base.like(reply.params, take_fixed=False) if base else reply.params.snapshot()
    if base and is_difference:
        params = base.patched(params)
    if (not base or params.version != base.version) and (key := params.non_finite_key()):
        hint = ", as it did when sent: register a constant, such as a mask, with persistent=False"
        raise ValueError(f"key {key!r} holds NaN or infinity{hint if base and base.non_finite_key() == key else ''}")
    return params


def size_of(model: FLModel) -> int:
    """The bytes of the tensors that travel with a task or a result."""
    size = 0 if model.params is None else model.params.nbytes
    return size + tensor_bytes(model.extras) if model.extras else size


def tensor_bytes(value: Any) -> int:
    """The bytes of all the tensors in a value, such as a model's extras."""
    return sum(leaf.nbytes for _, leaf in _leaves(value, "") if isinstance(leaf, Tensor | Params))


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a value, with ``change`` applied to each tensor and ``Params`` in it."""
    if isinstance(value, Tensor | Params):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return value


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors, ``Params`` and non-finite numbers in a value, each with its path."""
    if isinstance(value, Tensor | Params) or (isinstance(value, float) and not math.isfinite(value)):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")
