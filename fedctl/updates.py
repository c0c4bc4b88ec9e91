"""Checks a client's reply, and passes it through the job's filters, before it can touch any state."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedctl.layout import Role
from fedctl.model import FLModel, ParamsType
from fedctl.params import Params
from fedctl.participant import Client

_MAX_WEIGHT = 1e18  # far from overflowing a sum
_RESIDUALS = "filter_residuals"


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
    if not all(isinstance(field, dict) for field in (result.meta, result.extras, result.metrics or {})):
        raise BadUpdateError("meta, extras and metrics must be dicts")
    if result.params is not None:
        result.params_type = ParamsType.FULL
    if result.metrics:
        result.metrics = {name: _plain(value) for name, value in result.metrics.items()}
        if any(isinstance(value, int) and abs(value) > sys.float_info.max for value in result.metrics.values()):
            raise BadUpdateError("a metric is too large to average")
    for name, extra in result.extras.items():
        if isinstance(extra, Params) and (key := extra.non_finite_key()):
            raise BadUpdateError(f"extras[{name!r}] holds NaN or infinity at key {key!r}")
    weight = _plain(result.meta.get("NUM_STEPS_CURRENT_ROUND") if result.num_samples is None else result.num_samples)
    if weight is None:
        weight = default_weight
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight <= _MAX_WEIGHT:
        raise BadUpdateError(f"num_samples must be a number from 0 to {_MAX_WEIGHT:g}, but is {weight!r}")
    result.num_samples, result.error = weight, None
    return result


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.generic) else value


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
    return size + _tensor_bytes(model.extras) if model.extras else size


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, Tensor | Params):
        return value.nbytes
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(map(_tensor_bytes, items))


@dataclass
class FilteredUpdate:
    """An update as it travels: the change in each flat buffer of weights, encoded, and the statistics as they are.

    A filter has ``encode(tensors, client)`` and ``decode(tensors, max_size)``, from and to a dict of tensors.
    ``max_size`` is the most elements that the decoded changes can rightly have, all together.
    A lossy filter has an ``error_feedback`` attribute: if true, what it drops is added to the client's next update.
    """

    weights: dict[str, Tensor]
    statistics: list[Tensor]

    @classmethod
    def encode(cls, params: Params, base: Params, filters: Sequence[Any], client: Client) -> "FilteredUpdate":
        pairs = zip(params.widened().real_weights(), base.real_weights(), strict=True)
        weights = {f"weights{i}": new - old for i, (new, old) in enumerate(pairs)}
        # Neighbouring lossy filters share a residual. Others stay outside it, or it would cancel a filter's noise.
        runs = itertools.groupby(filters, key=lambda stage: hasattr(stage, "error_feedback"))
        for number, (is_lossy, run) in enumerate(runs):
            stages = list(run)
            if is_lossy and any(stage.error_feedback for stage in stages):
                residuals = client.state.setdefault(_RESIDUALS, {}).setdefault(number, {})
                weights = _encoded_with_feedback(weights, stages, client, residuals)
            else:
                weights = _encoded(weights, stages, client)
        return cls(weights, [params.flats[i].clone() for i in base.layout.statistics])

    def decode(self, base: Params, filters: Sequence[Any]) -> Params:
        """Raises ValueError if the tensors do not fit the model."""
        weights = _decoded(self.weights, filters, sum(map(len, base.real_weights())))
        params, changes = base.empty_like(), (weights.get(f"weights{i}") for i in itertools.count())
        statistics = iter(self.statistics)
        for group, old, new in zip(base.layout.groups, base.flats, params.writable_flats(), strict=True):
            if group.role is Role.WEIGHT:
                change = next(changes)
                if change is None or change.shape != _real(old).shape or not change.is_floating_point():
                    raise BadUpdateError("the filtered update's weights do not fit the model")
                torch.add(_real(old), change.to(old.device), out=_real(new))
            else:
                received = next(statistics, None)
                if received is None or (received.shape, received.dtype) != (old.shape, old.dtype):
                    raise BadUpdateError("the filtered update's buffers do not fit the model")
                new.copy_(received)
        return params

    @property
    def nbytes(self) -> int:
        return _tensor_bytes([self.weights, self.statistics])


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real())


def _encoded(tensors: dict[str, Tensor], stages: Sequence[Any], client: Client) -> dict[str, Tensor]:
    for stage in stages:
        tensors = stage.encode(tensors, client)
    return tensors


def _decoded(tensors: dict[str, Tensor], stages: Sequence[Any], max_size: int) -> dict[str, Tensor]:
    for stage in reversed(stages):
        tensors = stage.decode(tensors, max_size)
    return tensors


def _encoded_with_feedback(
    tensors: dict[str, Tensor], stages: Sequence[Any], client: Client, residuals: dict[str, Tensor]
) -> dict[str, Tensor]:
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    for name, tensor in wanted.items():
        if name in residuals and residuals[name].shape == tensor.shape:
            wanted[name] = residuals[name].to(tensor).add_(tensor)
    encoded = _encoded({**tensors, **wanted}, stages, client)
    arriving = _decoded(encoded, stages, sum(tensor.numel() for tensor in tensors.values()))
    residuals.update({name: tensor - arriving[name] for name, tensor in wanted.items()})
    return encoded
