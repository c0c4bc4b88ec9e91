"""The private copy of the module that steps are recorded from, and the ordinary autograd they are checked against."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..objective import Objective
from ..trees import leaves, substitute
from .graph import UnstackableError
from .streams import Stream

# A wrong step is wrong by its own size. These allow for rounding, and for the ReLUs and maxima that rounding flips,
# which weigh most in the gradient of a small tensor.
_TOLERANCE = 1e-2
_GRADIENT_TOLERANCE = 5e-2
_AUTOCAST_TOLERANCE = 0.15
_NEGLIGIBLE_SHARE = 1e-2
_NEGLIGIBLE_BUFFER = 1e-3


class Trial(NamedTuple):
    """What a forward and backward pass gave, and what it left in the buffers and the generators."""

    loss: Tensor
    gradients: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    stream: Stream


class Replica:
    """Its weights, examples and seed come in numbered variants, which depend on nothing but the job.

    `state` holds the trainable `parameters` and then the buffers. `frozen` holds the other parameters.
    """

    def __init__(self, module: nn.Module, objective: Objective, examples: Any, device: torch.device) -> None:
        if not all(isinstance(leaf, Tensor) for leaf in leaves(examples)):
            raise UnstackableError("batches hold something other than tensors")
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            raise UnstackableError("the state of a TorchScript module cannot be watched")
        _check_hooks(module)
        self.objective, self.examples, self.device = objective, examples, device
        self.module = copy.deepcopy(module).train()
        self.state, self.frozen = _own_tensors(self.module)
        self.parameters = {name: tensor for name, tensor in self.state.items() if tensor.requires_grad}
        if any(tensor.dtype not in (torch.float32, torch.float64) for tensor in self.parameters.values()):
            raise UnstackableError("the model has parameters that are neither float32 nor float64")
        generator = torch.Generator().manual_seed(0)
        self._base = [_perturbed(tensor, generator) for tensor in self.state.values()]

    def differentiate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.enable_grad():
            loss = self.objective(self.module, batch, self.device).loss
            # Given tensors, `grad` would suspend the recording's guard while the model's own backward code runs.
            edges = [get_gradient_edge(parameter) for parameter in self.parameters.values()]
            gradients = torch.autograd.grad([get_gradient_edge(loss)], edges, allow_unused=True)
        return loss.detach(), {name: g for name, g in zip(self.parameters, gradients, strict=True) if g is not None}

    def load(self, variant: int, batch_size: int) -> Any:
        """Set the module and the generators to a variant, and return its batch."""
        self.vary([tensor.detach() for tensor in self.state.values()], variant)
        Stream(self.device).seeded(variant).install_torch()
        return self.batch(variant, batch_size)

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

    def trial_of(self, original: nn.Module, variant: int, batch_size: int) -> Trial:
        """The trial on the job's own module, which it overwrites. Copying loses shared memory and layouts."""
        batch, tensors = self.load(variant, batch_size), original.state_dict(keep_vars=True)
        for name, tensor in self.state.items():
            tensors[name].detach().copy_(tensor.detach())
        if not all(torch.equal(tensors[name], parameter) for name, parameter in self.parameters.items()):
            raise UnstackableError("some of the model's parameters share their memory")
        with torch.enable_grad():
            loss = self.objective(original.train(), batch, self.device).loss
            loss.backward()
        gradients = {name: grad for name in self.parameters if (grad := tensors[name].grad) is not None}
        original.zero_grad()
        return Trial(loss.detach(), gradients, tensors, Stream(self.device).capture())

    def compare(self, got: Trial, right: Trial) -> None:
        check_trained(got.gradients, right.gradients)
        least = _AUTOCAST_TOLERANCE if self.objective.autocast else _TOLERANCE
        errors = {name: _norm(got.gradients[name] - gradient) for name, gradient in right.gradients.items()}
        sizes = {name: _norm(gradient) for name, gradient in right.gradients.items()}
        # A gradient that is zero in theory, such as that of a bias before a normalisation, is all rounding.
        floor = _NEGLIGIBLE_SHARE * max(sizes.values())
        agreements = {
            "the random numbers it draws": got.stream.is_level_with(right.stream),
            "the loss": _is_close(got.loss, right.loss, least, 0.0),
            **{
                f"the gradient of {name}": error <= max(least, _GRADIENT_TOLERANCE) * max(sizes[name], floor)
                for name, error in errors.items()
            },
            "the gradients": math.hypot(*errors.values()) <= least * math.hypot(*sizes.values()),
            **{
                name: _is_close(got.buffers[name], right.buffers[name], least, _NEGLIGIBLE_BUFFER)
                for name in self.state
                if name not in self.parameters
            },
        }
        if what := next((what for what, agrees in agreements.items() if not agrees), None):
            raise UnstackableError(f"a trial step differs from the ordinary one in {what}")


def check_trained(names: Iterable[str], expected: Iterable[str]) -> None:
    if list(names) != list(expected):
        raise UnstackableError("which parameters are trained differs from step to step")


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


def _is_close(got: Tensor, right: Tensor, tolerance: float, floor: float) -> bool:
    if torch.equal(got, right):
        return True
    return right.is_floating_point() and _norm(got - right) <= tolerance * max(_norm(right), floor)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach()))
