"""Builds the stacked step for each shape of cohort, and proves every one against ordinary autograd."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import Objective
from ..trees import leaves, substitute
from .codegen import Program, Step, accumulate, generate
from .graph import Graph, UnstackableError
from .lookahead import InputLayer, find_input_layer
from .python_state import StateWatch
from .recording import EscapeGuard, Recorder, is_random
from .rules import RULES
from .streams import Stream, default_generator
from .vectorize import vectorize

# A wrong step is wrong by its own size. These allow for rounding, and for a ReLU or a maximum that rounding flips.
_TOLERANCE = 1e-2
_AUTOCAST_TOLERANCE = 0.15
_NEGLIGIBLE_SHARE = 1e-2
_NEGLIGIBLE_BUFFER = 1e-3


class Compiler:
    """Works on a private copy of the module and on fixed examples, so that a step depends on nothing but its shape.

    A program's inputs are the stacked `state`, the `frozen` parameters, then the stacked tensors of a batch. Its sinks
    match the parameters named in `trained`.
    """

    def __init__(self, module: nn.Module, objective: Objective, examples: Any, device: torch.device) -> None:
        if not all(isinstance(leaf, Tensor) for leaf in leaves(examples)):
            raise UnstackableError("batches hold something other than tensors")
        if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters()):
            raise UnstackableError("the model's parameters have gradient hooks")
        self.examples, self.device = examples, device
        self._original = module
        self._objective = objective
        self._module = copy.deepcopy(module).train()
        self.state, self.frozen = _own_tensors(self._module)
        self._parameters = {name: tensor for name, tensor in self.state.items() if tensor.requires_grad}
        if any(tensor.dtype not in (torch.float32, torch.float64) for tensor in self._parameters.values()):
            raise UnstackableError("the model has parameters that are neither float32 nor float64")
        self._base = [_perturbed(tensor) for tensor in self.state.values()]
        self._watch = StateWatch(model=self._module, loss=objective.loss)
        self._graphs: dict[int, Graph] = {}
        self._programs: dict[tuple[int, int, bool], Program | str] = {}
        self._input_layers: dict[int, InputLayer | None] = {}
        self.trained: list[str] = []
        self.draws_random_numbers = False

    def graph(self, batch_size: int) -> Graph:
        """One client's forward and backward pass."""
        if batch_size not in self._graphs:
            self._graphs[batch_size] = self._record(batch_size)
        return self._graphs[batch_size]

    def input_layer(self, batch_size: int) -> InputLayer | None:
        """The layer that lets a program take several steps at once, if there is one."""
        if batch_size not in self._input_layers:
            graph, batch = self.graph(batch_size), len(self.state) + len(self.frozen)
            self._input_layers[batch_size] = find_input_layer(graph, len(self._parameters), batch)
        return self._input_layers[batch_size]

    def program(self, members: int, batch_size: int, looks_ahead: bool = False) -> Program:
        shape = members, batch_size, looks_ahead
        if shape not in self._programs:
            try:
                self._programs[shape] = self._compile(*shape)
            except torch.OutOfMemoryError:
                raise  # no fault of this shape
            except Exception as error:
                self._programs[shape] = reason(error)
        program = self._programs[shape]
        if isinstance(program, str):
            raise UnstackableError(program)
        return program

    def unrecorded(self, inputs: Sequence[Tensor], sinks: Sequence[Tensor], streams: Sequence[Stream]) -> Step:
        """A `Program` for one member and any batch size, which runs ordinary autograd."""
        state = [tensor[0] for tensor in inputs[: len(self.state)]]
        parts = (tensor[0] for tensor in inputs[len(self.state) + len(self.frozen) :])
        batch = substitute(self.examples, Tensor, lambda _: next(parts))

        def step(keep: float, scale: float) -> Tensor:
            with torch.inference_mode(False), streams[0].installed(), self._borrowing(state):
                loss, gradients = self._differentiate(batch)
            self._check_trained(gradients)
            accumulate(list(sinks), [gradient.unsqueeze(0) for gradient in gradients.values()], keep, scale)
            return loss.unsqueeze(0)

        return step

    @contextmanager
    def _borrowing(self, state: Sequence[Tensor]) -> Iterator[None]:
        """Point the module at other memory."""
        own = [tensor.data for tensor in self.state.values()]
        for tensor, data in zip(self.state.values(), state, strict=True):
            tensor.data = data
        try:
            yield
        finally:
            for tensor, data in zip(self.state.values(), own, strict=True):
                tensor.data = data

    def _check_trained(self, gradients: dict[str, Tensor]) -> None:
        if list(gradients) != self.trained:
            raise UnstackableError("which parameters are trained differs from step to step")

    def _record(self, batch_size: int) -> Graph:
        with self._watch.unchanged(), self._watch.following_code():
            self._differentiate(self._load(0, batch_size))
        batch = self._load(0, batch_size)
        with self._watch.unchanged():
            recorder = Recorder([*self.state.values(), *self.frozen.values(), *leaves(batch)])
            with recorder, EscapeGuard(recorder):
                loss, gradients = self._differentiate(batch)
        graph = recorder.graph([loss, *gradients.values()])
        self.trained = self.trained or list(gradients)
        self._check_trained(gradients)
        unwritable = graph.inputs[: len(self._parameters)] + graph.inputs[len(self.state) :][: len(self.frozen)]
        if any(value.storage in graph.last_writes() for value in unwritable):
            raise UnstackableError("the model changes its parameters in its forward pass")
        # A closure in the copy still points at the module that it was copied from.
        originals = {tensor.untyped_storage().data_ptr() for tensor in self._original.state_dict().values()}
        if any(tensor.untyped_storage().data_ptr() in originals for tensor in graph.constants.values()):
            raise UnstackableError("the model reaches its own tensors through a closure")
        is_drawing = any(is_random(call.op) and call.op not in RULES for call in graph.calls)
        if self._graphs and is_drawing != self.draws_random_numbers:
            raise UnstackableError("the model draws random numbers for some batch sizes only")
        self.draws_random_numbers = is_drawing
        return graph

    def _compile(self, members: int, batch_size: int, looks_ahead: bool) -> Program:
        layer = self.input_layer(batch_size) if looks_ahead else None
        graph = layer.graph if layer else self.graph(batch_size)
        # Members differ from each other and from the recording, in weights, examples and seed.
        variants = range(1, members + 1)
        batches = zip(*(leaves(self._batch(variant, batch_size)) for variant in variants), strict=True)
        batch = [torch.stack(column) for column in batches]
        state = [tensor.new_empty(members, *tensor.shape) for tensor in self._base]
        inputs = [*state, *(tensor.detach() for tensor in self.frozen.values()), *batch]

        def fill() -> None:
            for member, variant in enumerate(variants):
                self._vary([tensor[member] for tensor in state], variant)

        fill()
        examples = [*inputs[: len(inputs) - len(batch)], *(tensor.clone() for tensor in batch)]
        examples += [state[0].new_zeros(members, *value.shape) for value in graph.inputs[len(examples) :]]
        program = generate(vectorize(graph, examples, members), len(self._parameters))
        program = layer.windowed(program) if layer else program
        fill()
        stacked = dict(zip(self.state, state, strict=True))
        gradients = {name: torch.empty_like(stacked[name]) for name in self.trained}
        with torch.inference_mode():
            losses = program(inputs, list(gradients.values()), [self._stream(variant) for variant in variants])(0, 1)
        for member in {0, members - 1}:
            self._check(variants[member], batch_size, losses[member], _row(gradients, member), _row(stacked, member))
        return program

    def _check(
        self, variant: int, batch_size: int, loss: Tensor, gradients: dict[str, Tensor], state: dict[str, Tensor]
    ) -> None:
        right_loss, expected = self._differentiate(self._load(variant, batch_size))
        self._check_trained(expected)
        # A gradient that is zero in theory, such as that of a bias before a normalisation, is all rounding.
        floor = _NEGLIGIBLE_SHARE * max(_norm(gradient) for gradient in expected.values())
        pairs = [("the loss", loss, right_loss, 0.0)]
        pairs += [(f"the gradient of {name}", gradients[name], right, floor) for name, right in expected.items()]
        pairs += [
            (name, state[name], right, _NEGLIGIBLE_BUFFER)
            for name, right in self.state.items()
            if not right.requires_grad
        ]
        tolerance = _AUTOCAST_TOLERANCE if self._objective.autocast else _TOLERANCE
        for what, got, right, least in pairs:
            if torch.equal(got, right):
                continue
            if not right.is_floating_point() or not _norm(got - right) <= tolerance * max(_norm(right), least):
                raise UnstackableError(f"a trial step differs from the ordinary one in {what}")

    def _differentiate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.enable_grad():
            loss = self._objective(self._module, batch, self.device).loss
            gradients = torch.autograd.grad(loss, list(self._parameters.values()), allow_unused=True)
        return loss.detach(), {name: g for name, g in zip(self._parameters, gradients, strict=True) if g is not None}

    def _load(self, variant: int, batch_size: int) -> Any:
        """Set the module and the generators to a variant, and return its batch."""
        self._vary([tensor.detach() for tensor in self.state.values()], variant)
        self._seed(variant)
        return self._batch(variant, batch_size)

    def _vary(self, state: Sequence[Tensor], variant: int) -> None:
        for position, (tensor, base) in enumerate(zip(state, self._base, strict=True)):
            if position < len(self._parameters):
                torch.mul(base, 0.9 + 0.2 / (1 + variant), out=tensor)
            else:
                tensor.copy_(base)

    def _batch(self, variant: int, batch_size: int) -> Any:
        rows = torch.arange(variant, variant + batch_size, device=self.device)
        return substitute(self.examples, Tensor, lambda tensor: tensor[rows % len(tensor)].contiguous())

    def _seed(self, variant: int) -> None:
        for device in (torch.device("cpu"), self.device):
            default_generator(device).manual_seed(variant)

    def _stream(self, variant: int) -> Stream:
        self._seed(variant)
        stream = Stream(self.device)
        stream.capture()
        return stream


def reason(error: Exception) -> str:
    if isinstance(error, UnstackableError):
        return str(error)
    return f"the stacked step raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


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


def _perturbed(tensor: Tensor) -> Tensor:
    """Parameters that start at zero would hide faults in the gradients behind them."""
    if not tensor.requires_grad or tensor.any():
        return tensor.detach().clone()
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return noise.mul_(0.02).to(tensor.device, tensor.dtype)


def _row(tensors: dict[str, Tensor], member: int) -> dict[str, Tensor]:
    return {name: tensor[member] for name, tensor in tensors.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach()))
