"""Builds a job's ``nn.Module``, and lends a worker's one copy of it to each client in turn."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fedctl.errors import Problem, SpecError
from fedctl.layout import Layout, Role
from fedctl.params import Params
from fedctl.participant import seed_generators
from fedctl.store import Allocator
from fedctl.workload import Workload, derive_seed

_CPU = torch.device("cpu")


def build_module(workload: Workload, name: str | None = None) -> nn.Module:
    """Always on the CPU, so that a seed gives the same start on every executor."""
    if workload.model is None:
        raise ValueError("this job has no model")
    seed_generators(derive_seed(workload.seed, "model", name), _CPU)
    module = workload.model.build()
    if not isinstance(module, nn.Module):
        raise SpecError([Problem("model", f"gave a {type(module).__name__}, not a torch.nn.Module")])
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise SpecError([Problem("model", "has lazy layers: run one batch through it before returning it")])
    return module


def initial_params(
    module: nn.Module, weights: Path | None, local_patterns: Sequence[str], allocator: Allocator
) -> Params:
    tensors = module.state_dict()
    local: set[str] = set()
    for pattern in local_patterns:
        if not (matches := fnmatch.filter(tensors, pattern)):
            raise SpecError([Problem("trainer.local_keys", f"{pattern!r} matches no tensor of the model")])
        local.update(matches)
    layout = Layout.of_module(module, local)
    if weights is not None:
        stored = _read_weights(weights, layout)
        for first, alias in ((first, alias) for alias, first in layout.aliases.items() if alias in stored):
            stored.setdefault(first, stored[alias])
        tensors = {**tensors, **stored}
    return Params.pack(layout, tensors, allocator)


def _read_weights(path: Path, layout: Layout) -> dict[str, Tensor]:
    try:
        stored = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        message = f"{path} is not a safetensors file ({error}); pickled files such as .pt are never read"
        raise SpecError([Problem("model.weights", message)]) from None
    given = {layout.aliases.get(name, name) for name in stored}
    absent = (f"missing key {name!r}" for name in layout.slots if layout.aliases.get(name, name) not in given)
    if reason := layout.mismatch({name: tuple(t.shape) for name, t in stored.items()}) or next(absent, None):
        raise SpecError([Problem("model.weights", f"{path} does not fit the model: {reason}")])
    return stored


class Workspace:
    """Whatever one client does to the module's attributes and buffers is undone before the next gets it."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device)
        self._attributes = [(part, dict(vars(part))) for part in module.modules()]
        self._tables = [
            (table, table.copy())
            for part in module.modules()
            for name, table in vars(part).items()
            if isinstance(table, dict | list) and (table or "hook" not in name or name.endswith("ward_hooks"))
        ]
        self._tensors = module.state_dict(keep_vars=True)
        self._trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        stored = set(map(id, self._tensors.values()))
        self._unstored = [(buffer, buffer.clone()) for buffer in module.buffers() if id(buffer) not in stored]
        self._frozen_mark: object = None

    def load(self, params: Params | None) -> nn.Module:
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        for table, contents in self._tables:
            table.clear()
            table.update(contents) if isinstance(table, dict) else table.extend(contents)
        for parameter, trainable in self._trainable:
            parameter.grad, parameter.requires_grad = None, trainable
        with torch.no_grad():
            for buffer, initial in self._unstored:
                buffer.copy_(initial)
            if params:
                self._copy(params)
        return self.module.train()

    def _copy(self, params: Params) -> None:
        slots, flats, fixed_flats = params.layout.slots, params.flats, params.fixed_flats
        if slots.keys() != self._tensors.keys():
            raise ValueError(f"the task's params do not fit the job's model at {sorted(slots.keys() ^ self._tensors)}")
        frozen = [tensor for name, tensor in self._tensors.items() if slots[name].role is Role.FROZEN]
        frozen_intact = self._frozen_mark == (params.fixed_version, [tensor._version for tensor in frozen])
        for name, tensor in self._tensors.items():
            slot = slots[name]
            if not (frozen_intact and slot.role is Role.FROZEN):
                tensor.copy_(slot.view(fixed_flats if slot.fixed else flats))
        self._frozen_mark = params.fixed_version, [tensor._version for tensor in frozen]
