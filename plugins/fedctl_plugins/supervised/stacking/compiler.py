"""Builds the stacked step for each shape of cohort, and proves every one against ordinary autograd."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedctl import SpecError

from ..objective import Objective
from ..trees import leaves, substitute
from .accumulation import accumulate
from .codegen import Program, Step, generate
from .graph import Graph, UnstackableError
from .lookahead import InputLayer, find_input_layer
from .python_state import StateWatch
from .recording import EscapeGuard, Recorder, is_random
from .replica import Replica, Trial, check_trained
from .rules import RULES
from .streams import Stream
from .vectorize import vectorize

T = TypeVar("T")


class Compiler:
    """Works on a `Replica`, so that a step depends on nothing but its shape.

    A program's inputs are the stacked `state`, the `frozen` parameters, then the stacked tensors of a batch. Its sinks
    match the parameters named in `trained`.
    """

    def __init__(self, module: nn.Module, objective: Objective, examples: Any, device: torch.device) -> None:
        self.examples, self.device = examples, device
        self._original = module
        self._replica = Replica(module, objective, examples, device)
        self.state, self.frozen = self._replica.state, self._replica.frozen
        self._weights = len(self._replica.parameters)
        self._watch = StateWatch(model=self._replica.module, loss=objective.loss)
        self._graphs: dict[int, Graph | str] = {}
        self._programs: dict[tuple[int, int, bool], Program | str] = {}
        self._input_layers: dict[int, InputLayer | None] = {}
        self.trained: list[str] = []
        self.draws_random_numbers = False

    def graph(self, batch_size: int) -> Graph:
        """One client's forward and backward pass."""
        return _once(self._graphs, batch_size, lambda: self._record(batch_size))

    def input_layer(self, batch_size: int) -> InputLayer | None:
        """The layer that lets a program take several steps at once, if there is one."""
        if batch_size not in self._input_layers:
            graph, batch = self.graph(batch_size), len(self.state) + len(self.frozen)
            self._input_layers[batch_size] = find_input_layer(graph, self._weights, batch)
        return self._input_layers[batch_size]

    def program(self, members: int, batch_size: int, looks_ahead: bool = False) -> Program:
        shape = members, batch_size, looks_ahead
        return _once(self._programs, shape, lambda: self._compile(*shape))

    def unrecorded(self, inputs: Sequence[Tensor], sinks: Sequence[Tensor], streams: Sequence[Stream]) -> Step:
        """A `Program` for one member and any batch size, which runs ordinary autograd."""
        state = [tensor[0] for tensor in inputs[: len(self.state)]]
        parts = (tensor[0] for tensor in inputs[len(self.state) + len(self.frozen) :])
        batch = substitute(self.examples, Tensor, lambda _: next(parts))

        def step(keep: float, scale: float) -> Tensor:
            with torch.inference_mode(False), streams[0].installed(), self._replica.borrowing(state):
                loss, gradients = self._replica.differentiate(batch)
            check_trained(gradients, self.trained)
            accumulate(list(sinks), [gradient.unsqueeze(0) for gradient in gradients.values()], keep, scale)
            return loss.unsqueeze(0)

        return step

    def _record(self, batch_size: int) -> Graph:
        replica = self._replica
        batch = replica.load(0, batch_size)
        with self._watch.unchanged(), self._watch.following_code():
            replica.differentiate(batch)
        batch = replica.load(0, batch_size)
        with self._watch.unchanged():
            recorder = Recorder([*self.state.values(), *self.frozen.values(), *leaves(batch)])
            with recorder, EscapeGuard(recorder):
                loss, gradients = replica.differentiate(batch)
        graph = recorder.graph([loss, *gradients.values()])
        self.trained = self.trained or list(gradients)
        check_trained(gradients, self.trained)
        unwritable = graph.inputs[: self._weights] + graph.inputs[len(self.state) :][: len(self.frozen)]
        if not graph.last_writes().keys().isdisjoint(value.storage for value in unwritable):
            raise UnstackableError("the model changes its parameters in its forward pass")
        # A closure in the copy still points at the module that it was copied from.
        originals = {tensor.untyped_storage().data_ptr() for tensor in self._original.state_dict().values()}
        if any(tensor.untyped_storage().data_ptr() in originals for tensor in graph.constants.values()):
            raise UnstackableError("the model reaches its own tensors through a closure")
        is_drawing = any(is_random(call.op) and call.op not in RULES for call in graph.calls)
        if self._graphs and is_drawing != self.draws_random_numbers:
            raise UnstackableError("the model draws random numbers for some batch sizes only")
        self.draws_random_numbers = is_drawing
        if not self._graphs:  # later, the job's module is in use by clients
            replica.compare(replica.outcome(loss, gradients), replica.trial_of(self._original, 0, batch_size))
        return graph

    def _compile(self, members: int, batch_size: int, looks_ahead: bool) -> Program:
        replica = self._replica
        layer = self.input_layer(batch_size) if looks_ahead else None
        graph = layer.graph if layer else self.graph(batch_size)
        # Members differ from each other and from the recording, in weights, examples and seed.
        variants = range(1, members + 1)
        batches = zip(*(leaves(replica.batch(variant, batch_size)) for variant in variants), strict=True)
        batch = [torch.stack(column) for column in batches]
        state = {name: tensor.new_empty(members, *tensor.shape) for name, tensor in self.state.items()}
        inputs = [*state.values(), *(tensor.detach() for tensor in self.frozen.values()), *batch]

        def fill() -> None:
            for member, variant in enumerate(variants):
                replica.vary([tensor[member] for tensor in state.values()], variant)

        fill()
        examples = [*inputs[: len(inputs) - len(batch)], *(tensor.clone() for tensor in batch)]
        examples += [inputs[0].new_zeros(members, *value.shape) for value in graph.inputs[len(examples) :]]
        program = generate(vectorize(graph, examples, members), self._weights)
        program = layer.windowed(program) if layer else program
        fill()
        gradients = {name: torch.empty_like(state[name]) for name in self.trained}
        streams = [Stream(self.device).seeded(variant) for variant in variants]
        with torch.inference_mode():
            losses = program(inputs, list(gradients.values()), streams)(0, 1)
        for member in {0, members - 1}:
            got = Trial(losses[member], _row(gradients, member), _row(state, member), streams[member])
            replica.compare(got, replica.outcome(*replica.differentiate(replica.load(variants[member], batch_size))))
        return program


def reason(error: Exception) -> str:
    if isinstance(error, UnstackableError):
        return str(error)
    return f"the stacked step raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _once(known: dict[Any, T | str], key: Any, build: Callable[[], T]) -> T:
    """A refusal is remembered too: a second try could pass, and a worker's history would then decide the bits."""
    if key not in known:
        try:
            known[key] = build()
        except (torch.OutOfMemoryError, SpecError):
            raise  # no fault of this shape
        except Exception as error:
            known[key] = reason(error)
    if isinstance(built := known[key], str):
        raise UnstackableError(built)
    return built


def _row(tensors: dict[str, Tensor], member: int) -> dict[str, Tensor]:
    return {name: tensor[member] for name, tensor in tensors.items()}
