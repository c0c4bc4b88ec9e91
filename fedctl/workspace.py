"""Builds a job's ``nn.Module``, and lends a worker's one copy of it to each client in turn."""

import contextlib
import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
    try:
        layout = Layout.of_module(module, local)
    except TypeError as error:
        raise SpecError([Problem("model", str(error))]) from None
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
    """Whatever one client does to the module's attributes, tensors and hooks is undone before the next gets it."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device).train()
        parts = [vars(part) for part in module.modules()]
        inner = [table for part in parts for table in part.values() if isinstance(table, dict | list)]
        self._tables: list[tuple[Any, Any]] = [(table, table.copy()) for table in (*parts, *inner) if table]
        self._empty_tables = [table for table in inner if not table]
        self._layout: Layout | None = None
        self._tensors = module.state_dict(keep_vars=True)
        self._trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self._frozen = [(name, each) for name, each in module.named_parameters() if not each.requires_grad]
        self._memory = [(tensor, tensor.data) for tensor in (*module.parameters(), *module.buffers())]
        self._own_hooks = {key for parameter in module.parameters() for hooks in _hooks(parameter) for key in hooks}
        stored = set(map(id, self._tensors.values()))
        loose = [value for part in parts for value in part.values() if type(value) is Tensor and value.is_leaf]
        others = (tensor for tensor in (*module.buffers(), *loose) if id(tensor) not in stored)
        self._unstored = [(tensor, tensor.detach().clone()) for tensor in others if 0 not in tensor.stride()]
        self._fixed_version: int | None = None

    def load(self, params: Params | None) -> nn.Module:
        for current, original in self._tables:
            if len(current) != len(original):
                current.clear()
            if isinstance(current, dict):
                current.update(original)
            else:
                current[:] = original
        for table in self._empty_tables:
            if table:
                table.clear()
        for tensor, data in self._memory:
            tensor.data = data
        for parameter, trainable in self._trainable:
            parameter.grad, parameter.requires_grad = None, trainable
            for hooks in _hooks(parameter):
                for key in hooks.keys() - self._own_hooks:
                    del hooks[key]
        with torch.no_grad():
            for buffer, initial in self._unstored:
                buffer.copy_(initial)
            if params:
                self._copy(params)
        return self.module

    def unfrozen(self) -> str | None:
        """A frozen parameter that the module's present holder has made trainable, if there is one."""
        return next((name for name, parameter in self._frozen if parameter.requires_grad), None)

    def _copy(self, params: Params) -> None:
        layout = params.layout
        if layout is not self._layout:
            if odd := sorted(layout.slots.keys() ^ self._tensors.keys()):
                raise ValueError(f"the task's params do not fit the job's model at {odd}")
            self._layout, self._fixed_version = layout, None
            self._fixed = [(self._tensors[name], slot) for name, slot in layout.slots.items() if slot.fixed]
        if sources := layout.views(params.flats):
            torch._foreach_copy_([self._tensors[name] for name in sources], list(sources.values()))
        is_same, is_unwritten = self._fixed_version == params.fixed_version, torch._C._is_cow_tensor  # type: ignore[attr-defined]
        for tensor, slot in [pair for pair in self._fixed if not (is_same and is_unwritten(pair[0]))]:
            tensor.copy_(slot.view(params.fixed_flats))
            if slot.role is Role.FROZEN:
                # Marks the memory copy-on-write. Any write clears that, even one through .data, which _version misses.
                with contextlib.suppress(RuntimeError):  # memory that is not torch's own is copied each time
                    torch._lazy_clone(tensor)
        self._fixed_version = params.fixed_version


def _hooks(parameter: Tensor) -> list[Any]:
    return [hooks for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if hooks]
