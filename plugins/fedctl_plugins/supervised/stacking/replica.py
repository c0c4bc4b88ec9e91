"""The private copy of the module that steps are recorded from, and the ordinary autograd they are checked against."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..objective import Objective, Outcome
from ..trees import leaves, substitute
from .graph import UnstackableError
from .proof import Trial
from .streams import Stream

_STEP_SHARE = 0.02  # how far a trial's step moves each weight, as a share of its size


class Replica:
    """Its weights, examples and seed come in numbered variants, which depend on nothing but the job.

    `state` holds the trainable `parameters` and then the buffers. `frozen` holds the other parameters.
    """

    def __init__(self, module: nn.Module, objective: Objective, examples: Any, device: torch.device) -> None:
        if not all(isinstance(leaf, Tensor) for leaf in leaves(examples)):
            raise UnstackableError("batches hold something other than tensors")
        _check_hooks(module)
        self.objective, self.examples, self.device = objective, examples, device
        self.module = _copy_of(module)
        self.state, self.frozen = _own_tensors(self.module)
        self.parameters = {name: tensor for name, tensor in self.state.items() if tensor.requires_grad}
        if any(tensor.dtype not in (torch.float32, torch.float64) for tensor in self.parameters.values()):
            raise UnstackableError("the model has parameters that are neither float32 nor float64")
        generator = torch.Generator().manual_seed(0)
        self._base = [_perturbed(tensor, generator) for tensor in self.state.values()]

    def differentiate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """A batch's loss, as in a `Trial`, and its gradients."""
        with torch.enable_grad():
            outcome = self.objective(self.module, batch, self.device)
            # Given tensors, `grad` would suspend the recording's guard while the model's own backward code runs.
            edges = [get_gradient_edge(parameter) for parameter in self.parameters.values()]
            gradients = torch.autograd.grad([get_gradient_edge(outcome.loss)], edges, allow_unused=True)
        named = zip(self.parameters, gradients, strict=True)
        return self._loss_of(outcome, batch), {name: gradient for name, gradient in named if gradient is not None}

    def _loss_of(self, outcome: Outcome, batch: Any) -> Tensor:
        mean, count = self.objective.mean(outcome, len(leaves(batch)[0]))
        if mean.itemsize < 4:  # half precision could not hold the count
            mean = mean.float()
        if not isinstance(count, Tensor):
            count = torch.full((), count, dtype=mean.dtype, device=mean.device)
        return torch.stack([mean, count.to(mean.dtype)])

    def load(self, variant: int, batch_size: int) -> Any:
        """Set the module and the generators to a variant, and return its batch."""
        self.vary([tensor.detach() for tensor in self.state.values()], variant)
        self.seed(variant)
        return self.batch(variant, batch_size)

    def seed(self, variant: int) -> None:
        Stream(self.device).seeded(variant).install_torch()

    def vary(self, state: Sequence[Tensor], variant: int) -> None:
        for position, (tensor, base) in enumerate(zip(state, self._base, strict=True)):
            if position < len(self.parameters):
                torch.mul(base, 0.9 + 0.2 / (1 + variant), out=tensor)
            else:
                tensor.copy_(base)

    def batch(self, variant: int, batch_size: int) -> Any:
        rows = torch.arange(variant, variant + batch_size, device=self.device)
        return substitute(self.examples, Tensor, lambda tensor: tensor[rows % len(tensor)].contiguous())

    @contextmanager
    def borrowing(self, state: Sequence[Tensor]) -> Iterator[None]:
        """Point the module at other memory."""
        own = [tensor.data for tensor in self.state.values()]
        for tensor, data in zip(self.state.values(), state, strict=True):
            tensor.data = data
        try:
            yield
        finally:
            for tensor, data in zip(self.state.values(), own, strict=True):
                tensor.data = data

    def outcome(self, loss: Tensor, gradients: Mapping[str, Tensor]) -> Trial:
        """The trial that `differentiate` has just finished."""
        _check_hooks(self.module)
        if any(parameter.grad is not None for parameter in self.parameters.values()):
            raise UnstackableError("the model fills in its parameters' .grad itself")
        buffers = {name: tensor.clone() for name, tensor in self.state.items() if name not in self.parameters}
        return Trial(loss, gradients, buffers, Stream(self.device).capture())

    def trial_of(self, original: nn.Module, batch_size: int, steps: int) -> tuple[Trial, Any]:
        """The trial of the job's own module after some steps of training, which overwrite its weights.

        The copy is left where that trial began. Also returns the trial's batch.
        """
        tensors = original.state_dict(keep_vars=True)
        own = [tensor.detach() for tensor in self.state.values()]
        theirs = [tensors[name].detach() for name in self.state]
        self.load(0, batch_size)
        torch._foreach_copy_(theirs, own)
        if not all(map(torch.equal, theirs[: len(self.parameters)], own)):
            raise UnstackableError("some of the model's parameters share their memory")
        for step in range(steps):
            for name, gradient in self._backward(original, tensors, self.batch(step, batch_size))[1].items():
                _take_step(tensors[name].detach(), gradient)
        torch._foreach_copy_(own, theirs)
        self.seed(steps)
        loss, gradients = self._backward(original, tensors, self.batch(steps, batch_size))
        buffers = {name: tensors[name] for name in self.state if name not in self.parameters}
        trial = Trial(loss, gradients, buffers, Stream(self.device).capture())
        self.seed(steps)
        return trial, self.batch(steps, batch_size)

    def _backward(
        self, module: nn.Module, tensors: Mapping[str, Tensor], batch: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """As `differentiate`, but in the way of the ordinary loop."""
        with torch.enable_grad():
            outcome = self.objective(module, batch, self.device)
            outcome.loss.backward()
        gradients = {name: grad for name in self.parameters if (grad := tensors[name].grad) is not None}
        module.zero_grad()
        return self._loss_of(outcome, batch), gradients


def _take_step(weight: Tensor, gradient: Tensor) -> None:
    if length := float(torch.linalg.vector_norm(gradient)):
        weight.add_(gradient, alpha=-_STEP_SHARE * float(torch.linalg.vector_norm(weight)) / max(length, 1e-30))


def _copy_of(module: nn.Module) -> nn.Module:
    """Refuses a module that keeps a view of its own tensors, since in a copy the view would stand still."""
    copied: dict[int, Any] = {}
    twin = copy.deepcopy(module, copied)
    state = list(module.state_dict(keep_vars=True).values())
    stored = set(map(id, state))
    # `deepcopy` lists here all that it has copied.
    others = [item for item in copied.get(id(copied), ()) if id(item) not in stored]
    addresses = [item.data_ptr() for item in others if isinstance(item, Tensor) and item.layout is torch.strided]
    addresses += [item.ctypes.data for item in others if isinstance(item, np.ndarray)]
    for storage in (tensor.untyped_storage() for tensor in state if addresses):
        if any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses):
            raise UnstackableError("the model keeps a view of one of its own tensors")
    return twin


def _check_hooks(module: nn.Module) -> None:
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()):
        raise UnstackableError("the model's parameters have gradient hooks")


def _own_tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Trainable parameters then buffers, and frozen parameters: each once, and each given a storage of its own."""
    tensors: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensors.setdefault(id(tensor), (name, tensor))
    for _, tensor in tensors.values():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        tensor.grad = None
    frozen: dict[str, Tensor] = {
        name: t for name, t in tensors.values() if isinstance(t, nn.Parameter) and not t.requires_grad
    }
    state = sorted(
        ((name, t) for name, t in tensors.values() if name not in frozen), key=lambda x: not x[1].requires_grad
    )
    return dict(state), frozen


def _perturbed(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Parameters at zero would hide faults behind them, and a stale copy of one would pass for the real one."""
    if not tensor.requires_grad:
        return tensor.detach().clone()
    if not tensor.any():
        return torch.randn(tensor.shape, generator=generator).mul_(0.02).to(tensor)
    return tensor.detach() * torch.empty(tensor.shape[-1:]).uniform_(0.8, 1.2, generator=generator).to(tensor)
