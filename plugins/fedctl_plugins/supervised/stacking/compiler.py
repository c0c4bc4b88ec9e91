"""Builds the stacked step for each shape of cohort, and proves every one against ordinary autograd."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedctl import SpecError

from ..objective import Objective
from ..trees import leaves, substitute, tensor_bytes
from .accumulation import accumulate
from .codegen import Program, Step, generate
from .graph import Graph, UnstackableError
from .lookahead import InputLayer, find_input_layer
from .proof import Trial, as_float64, check_same, check_trained, difference, in_float64, run_graph
from .python_state import StateWatch
from .recording import EscapeGuard, Recorder, is_random
from .replica import Replica
from .rules import RULES
from .streams import Stream
from .vectorize import vectorize

_REAL_STEPS = 2
# Each tolerance is a share of a tensor's size. A recording makes the ordinary step's very calls, so it has no excuse.
_RECORDING_TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}
# A stacked step adds in another order. Now and then that flips a ReLU or a maximum, and float64 must decide.
_STACKING_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}
_FLIP_TOLERANCE, _AUTOCAST_FLIP_TOLERANCE = 5e-2, 0.15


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
        self._dtype = min(
            (weight.dtype for weight in self._replica.parameters.values()), key=lambda dtype: dtype.itemsize
        )
        self.example_bytes = max(1, tensor_bytes(examples) // len(leaves(examples)[0]))
        self._watch = StateWatch(model=self._replica.module, loss=objective.loss)
        self._graphs: dict[int, Graph | str] = {}
        self._programs: dict[tuple[int, int, bool], Program | str] = {}
        self._input_layers: dict[int, InputLayer | None] = {}
        self.trained: list[str] = []
        self.draws_random_numbers = False

    @property
    def unreached(self) -> list[str]:
        """The trainable weights that get no gradient."""
        return [name for name in self._replica.parameters if name not in self.trained]

    def graph(self, batch_size: int, most_bytes: float = math.inf) -> Graph:
        """One client's forward and backward pass, unless that makes tensors of more than `most_bytes`."""
        return _once(self._graphs, batch_size, lambda: self._record(batch_size, most_bytes))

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

    def _record(self, batch_size: int, most_bytes: float) -> Graph:
        replica = self._replica
        batch = replica.load(0, batch_size)
        with self._watch.unchanged(), self._watch.following_code():
            replica.differentiate(batch)
        batch = replica.load(0, batch_size)
        with self._watch.unchanged():
            recorder = Recorder([*self.state.values(), *self.frozen.values(), *leaves(batch)], most_bytes)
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
        replica.outcome(loss, gradients)
        del recorder, loss, gradients
        self._prove_recording(graph, batch_size)
        return graph

    def _prove_recording(self, graph: Graph, batch_size: int) -> None:
        """Whatever the recording has frozen shows once the weights, the examples and the seed have moved on."""
        replica = self._replica
        if self._graphs:  # by now the job's module is in use by clients
            right = replica.outcome(*replica.differentiate(replica.load(1, batch_size)))
            batch = replica.load(1, batch_size)
        else:
            right, batch = replica.trial_of(self._original, batch_size, _REAL_STEPS)
        inputs = [tensor.detach() for tensor in (*self.state.values(), *self.frozen.values(), *leaves(batch))]
        check_same(self._trial(graph, inputs), right, _RECORDING_TOLERANCES[self._dtype])

    def _trial(self, graph: Graph, inputs: Sequence[Tensor]) -> Trial:
        loss, *gradients = run_graph(graph, inputs)
        buffers = dict(list(zip(self.state, inputs, strict=False))[self._weights :])
        return Trial(loss, dict(zip(self.trained, gradients, strict=True)), buffers, Stream(self.device).capture())

    def _compile(self, members: int, batch_size: int, looks_ahead: bool) -> Program:
        replica = self._replica
        layer = self.input_layer(batch_size) if looks_ahead else None
        graph = layer.graph if layer else self.graph(batch_size)
        program, trials = self._build(graph, layer, members, batch_size, Tensor.detach)
        flip_tolerance = _AUTOCAST_FLIP_TOLERANCE if replica.objective.autocast else _FLIP_TOLERANCE
        is_in_doubt = False
        for variant, got in trials.items():
            right = replica.outcome(*replica.differentiate(replica.load(variant, batch_size)))
            if difference(got, right, _STACKING_TOLERANCES[self._dtype]):
                check_same(got, right, flip_tolerance)
                is_in_doubt = True
        if is_in_doubt:
            with suppress(NotImplementedError):  # some of an accelerator's kernels have no float64 form
                self._prove_in_float64(graph, layer, members, batch_size)
        return program

    def _prove_in_float64(self, graph: Graph, layer: InputLayer | None, members: int, batch_size: int) -> None:
        _, trials = self._build(in_float64(graph), layer, members, batch_size, as_float64)
        recorded = in_float64(self.graph(batch_size))
        for variant, got in trials.items():
            batch = self._replica.load(variant, batch_size)
            inputs = [as_float64(tensor) for tensor in (*self.state.values(), *self.frozen.values(), *leaves(batch))]
            check_same(got, self._trial(recorded, inputs), _STACKING_TOLERANCES[torch.float64])

    def _build(
        self, graph: Graph, layer: InputLayer | None, members: int, batch_size: int, cast: Callable[[Tensor], Tensor]
    ) -> tuple[Program, dict[int, Trial]]:
        """A graph's program, and the trials of its first and last members, by the variants that they were given."""
        replica = self._replica
        # Members differ from each other and from the recording, in weights, examples and seed.
        variants = range(1, members + 1)
        batches = zip(*(leaves(replica.batch(variant, batch_size)) for variant in variants), strict=True)
        batch = [cast(torch.stack(column)) for column in batches]
        state = {name: cast(tensor.new_empty(members, *tensor.shape)) for name, tensor in self.state.items()}
        inputs = [*state.values(), *map(cast, self.frozen.values()), *batch]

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
            losses = program(inputs, list(gradients.values()), streams)(0, 1).reshape(members, 2)
        trials = {
            variants[member]: Trial(losses[member], _row(gradients, member), _row(state, member), streams[member])
            for member in {0, members - 1}
        }
        return program, trials


def reason(error: Exception) -> str:
    if isinstance(error, UnstackableError):
        return str(error)
    return f"the stacked step raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _once[T](known: dict[Any, T | str], key: Any, build: Callable[[], T]) -> T:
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
