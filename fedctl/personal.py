"""A client's own values of the tensors that ``local_keys`` names. They live in its state, and never travel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedctl.layout import Layout, Role
from fedctl.model import FLModel, ParamsType
from fedctl.params import Params
from fedctl.participant import Client
from fedctl.store import allocator_for
from fedctl.updates import map_tensors
from fedctl.values import decode_value

LOCAL_TENSORS = "local_tensors"  # their key in client.state


def has_local_tensors(params: Params | None) -> bool:
    """Whether each client has a model of its own, which differs from this one in its local tensors."""
    return params is not None and params.layout.has_local_tensors


def local_names(layout: Layout) -> list[str]:
    """The names of the local tensors. Tied ones count once."""
    return [name for name, slot in layout.slots.items() if slot.role is Role.LOCAL and name not in layout.aliases]


def local_tensors(params: Params, client: Client) -> dict[str, Tensor]:
    """A client's own values of a model's local tensors. Before its first turn, they are the model's."""
    if not has_local_tensors(params):
        return {}
    slots = params.layout.slots
    own = client.state.get(LOCAL_TENSORS, {})
    return {name: own.get(name, slots[name].view(params.fixed_flats)) for name in local_names(params.layout)}


def store_local_tensors(params: Params, client: Client, tensors: Mapping[str, Tensor]) -> None:
    """Copy into a client's state those of ``tensors`` that are local in this model."""
    if not has_local_tensors(params):
        return
    for name in local_names(params.layout):
        if name in tensors:
            client.state.setdefault(LOCAL_TENSORS, {})[name] = tensors[name].detach().clone()


def personal_params(params: Params, stored_state: bytes | None) -> Params:
    """A model with a client's own local tensors, from its state as a task carries it. At first it has none."""
    if stored_state is None or not has_local_tensors(params):
        return params
    state = decode_value(stored_state, allocator_for(torch.device("cpu")))
    own: Mapping[str, Tensor] = state.get(LOCAL_TENSORS, {})
    personal = params.snapshot()
    for name in own.keys() & local_names(params.layout):
        personal[name].copy_(own[name])
    return personal


def keep_local_tensors(reply: FLModel, given: Params, client: Client) -> None:
    """Move into the client's state each local tensor that its trainer returned with a new value."""
    returned, before = reply.params.read(), given.read()
    changed = {}
    for name in returned.keys() & local_names(given.layout):
        value = returned[name].detach().to(before[name])
        if reply.params_type == ParamsType.DIFF:
            value = before[name] + value
        if value.shape == before[name].shape and not torch.equal(value, before[name]):
            changed[name] = value
    store_local_tensors(given, client, changed)


def hide_local_tensors(result: FLModel, base: Params) -> None:
    """Give every model that a result holds beside its params the local tensors that its task came with."""

    def hidden(value: Any) -> Any:
        if not isinstance(value, Params) or value.layout is not base.layout:
            return value
        layout, travelling, _, ends = value.parts()
        return Params.assemble(layout, travelling, base.stores()[1], ends)

    for field in ("meta", "extras", "optimizer_params"):
        setattr(result, field, map_tensors(getattr(result, field), hidden))
