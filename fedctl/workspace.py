"""Builds a job's ``nn.Module``, and lends a worker's one copy of it to each client in turn."""

import contextlib
import copy
import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize

from fedctl.errors import Problem, SpecError
from fedctl.layout import Layout, Role
from fedctl.params import Params
from fedctl.participant import seed_generators
from fedctl.restoring import RestorePoint
from fedctl.spec import EDITION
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
    for layer in module.modules():
        _size_weight_observer(layer)
    return module


def _size_weight_observer(layer: nn.Module) -> None:
    """Give a layer prepared for quantisation its buffers for each channel, as its first batch would."""
    quantizer = dict(layer.named_children()).get("weight_fake_quant")
    if not isinstance(quantizer, FakeQuantize):
        return
    observer: Any = quantizer.activation_post_process
    if not hasattr(observer, "min_val") or observer.min_val.numel():
        return
    if isinstance(quantizer, FusedMovingAvgObsFakeQuantize):
        channels = layer.get_parameter("weight").shape[quantizer.ch_axis]
        observer.min_val.resize_(channels).fill_(torch.inf)
        observer.max_val.resize_(channels).fill_(-torch.inf)
        quantizer.scale.resize_(channels).fill_(1)
        quantizer.zero_point.resize_(channels).zero_()
    elif not hasattr(layer, "bn"):  # which would scale the weight before the observer sees it
        quantizer(layer.get_parameter("weight").detach())


def initial_params(
    module: nn.Module, weights: Path | None, local_patterns: Sequence[str], allocator: Allocator, edition: int = EDITION
) -> Params:
    tensors = module.state_dict()
    local: set[str] = set()
    for pattern in local_patterns:
        if not (matches := fnmatch.filter(tensors, pattern)):
            raise SpecError([Problem("trainer.local_keys", f"{pattern!r} matches no tensor of the model")])
        local.update(matches)
    if local and edition > 1:  # a run of the first edition keeps the layout of its checkpoints
        local = _with_shared_memory(local, tensors)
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


def _with_shared_memory(names: set[str], tensors: Mapping[str, Any]) -> set[str]:
    """The names, and those of all tensors that share memory with one of them, through which it would travel."""
    dense = {name: t for name, t in tensors.items() if isinstance(t, Tensor) and t.layout is torch.strided}
    storages = {name: tensor.untyped_storage().data_ptr() for name, tensor in dense.items()}
    found = set(names)
    waiting = [name for name in names if name in dense]
    while waiting:
        name = waiting.pop()
        neighbours = (other for other in dense if storages[other] == storages[name] and other not in found)
        sharers = [other for other in neighbours if np.shares_memory(_bytes_of(dense[name]), _bytes_of(dense[other]))]
        found.update(sharers)
        waiting += sharers
    return found


def _bytes_of(tensor: Tensor) -> Any:
    """An array on the same memory. NumPy lacks some of torch's dtypes."""
    return tensor.unsqueeze(-1).view(torch.uint8).numpy()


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
    """A worker's one module. ``load`` makes it what building it, ``load_state_dict`` and ``train()`` would give."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device)
        self._has_own_train = any(map(_has_own_train, module.modules()))
        self._has_own_loading = Layout.own_loading(module) is not None
        if not self._has_own_train:
            module.train()
        self._tensors = module.state_dict(keep_vars=True)
        self._frozen = [(name, each) for name, each in module.named_parameters() if not each.requires_grad]
        # A module's own loading code may read, or keep, the values that it was built with.
        self._as_built = RestorePoint(module, overwritten=() if self._has_own_loading else self._tensors.values())
        self._layout: Layout | None = None
        self._fixed_version: int | None = None

    def load(self, params: Params | None) -> nn.Module:
        self._as_built.restore()
        if params:
            self._adopt(params.layout)
            if self._has_own_loading:
                self._load_state_dict(params)
            else:
                self._copy(params)
        if self._has_own_train or not self.module.training:  # TorchScript keeps its mode out of Python's reach
            self.module.train()
        return self.module

    def unfrozen(self) -> str | None:
        """A frozen parameter that the module's present holder has made trainable, if there is one."""
        return next((name for name, parameter in self._frozen if parameter.requires_grad), None)

    def changed_frozen(self, params: Params) -> str | None:
        """A frozen parameter that no longer has its value in ``params``, going by the marks of ``_copy``."""
        if self._has_own_loading or params.layout is not self._layout:
            return None
        for name, tensor in self._frozen:
            slot = params.layout.slots.get(name)
            is_touched = tensor.is_cpu and not torch._C._is_cow_tensor(tensor)
            if is_touched and slot and slot.role is Role.FROZEN and not tensor.equal(slot.view(params.fixed_flats)):
                return name
        return None

    def _adopt(self, layout: Layout) -> None:
        if layout is not self._layout:
            if odd := sorted(layout.slots.keys() ^ self._tensors.keys()):
                raise ValueError(f"the task's params do not fit the job's model at {odd}")
            self._layout, self._fixed_version = layout, None
            self._fixed = [(self._tensors[name], slot) for name, slot in layout.slots.items() if slot.fixed]

    def _load_state_dict(self, params: Params) -> None:
        state = copy.copy(self._tensors)  # with the layers' version numbers, which it has as an attribute
        state.update({name: tensor.clone() for name, tensor in params.read().items()})  # a hook may change or keep them
        if type(self.module).load_state_dict is nn.Module.load_state_dict:
            self.module.load_state_dict(state, strict=False)  # its state_dict may leave tensors out on purpose
        else:
            self.module.load_state_dict(state)

    @torch.no_grad()
    def _copy(self, params: Params) -> None:
        if sources := params.layout.views(params.flats):
            torch._foreach_copy_([self._tensors[name] for name in sources], list(sources.values()))
        is_same, is_unwritten = self._fixed_version == params.fixed_version, torch._C._is_cow_tensor
        for tensor, slot in [pair for pair in self._fixed if not (is_same and is_unwritten(pair[0]))]:
            tensor.copy_(slot.view(params.fixed_flats))
            if slot.role is Role.FROZEN and tensor.is_cpu:  # some CUDA kernels write without clearing the mark
                # Marks the memory copy-on-write. Any write clears that, even one through .data, which _version misses.
                with contextlib.suppress(RuntimeError):  # memory that is not torch's own is copied each time
                    torch._lazy_clone(tensor)
        self._fixed_version = params.fixed_version


def _has_own_train(layer: nn.Module) -> bool:
    return getattr(layer.train, "__func__", None) is not nn.Module.train
