"""Takes a client's reply through the job's filters, and back again."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fedctl.layout import Role
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.participant import Client
from fedctl.roles import Ends
from fedctl.updates import BadUpdateError, map_tensors, tensor_bytes

_RESIDUALS = "filter_residuals"

# What stands in an outline of extras for a tensor, for a model of the task's layout, and for any other Params.
_TENSOR, _MODEL, _PARAMS = "<tensor>", "<model>", "<params>"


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
        weights = _encode(weights, filters, client)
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
        return tensor_bytes([self.weights, self.statistics])


@dataclass
class FilteredExtras:
    """A reply's extras as they travel: their floating-point tensors, flat and encoded, and an outline of the rest."""

    outline: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def encode(cls, extras: dict[str, Any], base: Params | None, filters: Sequence[Any], client: Client) -> Self:
        flats: dict[str, Tensor] = {}

        def outlined(value: Tensor | Params) -> Any:
            if isinstance(value, Params):
                if base is None or value.layout is not base.layout:
                    return {_PARAMS: map_tensors(value.read(), outlined)}
                pairs = zip(value.flats, value.layout.groups, strict=True)
                buffers = [outlined(flat) if group.role is Role.WEIGHT else flat.clone() for flat, group in pairs]
                ends = value.parts()[3]
                return {_MODEL: [buffers, ends and list(ends)]}
            if not (value.is_floating_point() or value.is_complex()):
                return value
            name, real = f"extras{len(flats)}", _real(value.flatten())
            flats[name] = real.to(torch.promote_types(real.dtype, torch.float32))
            return {_TENSOR: [name, list(value.shape), value.new_empty(0)]}  # the empty tensor carries the dtype

        outline = map_tensors(extras, outlined)
        return cls(outline, _encode(flats, filters, client) if flats else {})

    def decode(self, base: Params | None, filters: Sequence[Any], max_size: int) -> dict[str, Any]:
        """Raises an exception if the tensors do not fit the outline, or hold more than ``max_size`` elements."""
        flats = _decoded(self.tensors, filters, max_size) if self.tensors else {}

        def filled(part: Any) -> Any:
            if isinstance(part, list | tuple):
                return type(part)(map(filled, part))
            if not isinstance(part, dict):
                return part
            if _TENSOR in part:
                name, shape, like = part[_TENSOR]
                return flats.pop(name).to(like.dtype.to_real()).view(like.dtype).reshape(shape)
            if _PARAMS in part:
                return Params(filled(part[_PARAMS]))
            if _MODEL in part and base is not None:
                return _model_like(base, *filled(part[_MODEL]))
            return {key: filled(item) for key, item in part.items()}

        return dict(filled(self.outline))


def _model_like(base: Params, buffers: list[Tensor], ends: list[Any] | None) -> Params:
    params = base.empty_like()
    for flat, received in zip(params.writable_flats(), buffers, strict=True):
        if received.shape != flat.shape:
            raise BadUpdateError("a model in the filtered extras does not fit the task's")
        flat.copy_(received)
    return Params.assemble(params.layout, *params.stores(), Ends(*ends) if ends else None)


@dataclass
class FilteredReply:
    """The parts of a reply that have been through the filters. None is for a part that there was nothing to do to."""

    update: FilteredUpdate | None
    extras: FilteredExtras | None

    @classmethod
    def take_from(
        cls, result: FLModel, base: Params | None, filters: Sequence[Any], client: Client, with_extras: bool = True
    ) -> Self:
        """Encode a result's params and extras, and remove them from it. ``base`` is what its task carried."""
        filtered = cls(None, None)
        if base and result.params is not None:
            filtered.update = FilteredUpdate.encode(result.params, base, filters, client)
            result.params = None
        if with_extras and result.extras:
            filtered.extras = FilteredExtras.encode(result.extras, base, filters, client)
            result.extras = {}
        return filtered

    def put_into(self, result: FLModel, base: Params | None, filters: Sequence[Any], max_extras: int = 2**62) -> None:
        """The way back from ``take_from``. ``max_extras`` is the most elements that the extras may decode to."""
        if self.update is not None and base is not None:
            result.params = self.update.decode(base, filters)
        if self.extras is not None:
            result.extras = self.extras.decode(base, filters, max_extras)

    def to_value(self) -> list[Any]:
        """As a value that can be stored or sent. ``from_value`` is the way back."""
        return [part and list(vars(part).values()) for part in (self.update, self.extras)]

    @classmethod
    def from_value(cls, value: list[Any]) -> Self:
        update, extras = value
        return cls(FilteredUpdate(*update) if update else None, FilteredExtras(*extras) if extras else None)

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.to_value())


def _encode(tensors: dict[str, Tensor], filters: Sequence[Any], client: Client) -> dict[str, Tensor]:
    """Apply every filter, with error feedback where one asks for it."""
    # Neighbouring lossy filters share a residual. Others stay outside it, or it would cancel a filter's noise.
    runs = itertools.groupby(filters, key=lambda stage: hasattr(stage, "error_feedback"))
    for number, (is_lossy, run) in enumerate(runs):
        stages = list(run)
        if is_lossy and any(stage.error_feedback for stage in stages):
            residuals = client.state.setdefault(_RESIDUALS, {}).setdefault(number, {})
            tensors = _encoded_with_feedback(tensors, stages, client, residuals)
        else:
            tensors = _encoded(tensors, stages, client)
    return tensors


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
