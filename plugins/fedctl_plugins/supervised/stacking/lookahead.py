"""Runs a linear layer that reads the examples directly for several steps of plain SGD at once.

Such a layer's inputs are known in advance. With earlier steps' inputs `X` and scaled output gradients `G`, its weight
is `W + G'X`, so a batch `x` gives `xW' + (xX')G`. Two large products then replace two thin ones in every step, which
spend most of their time on reading the weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .codegen import Program, Step
from .graph import Call, Graph, Value
from .onednn import matrix_product
from .streams import Stream

aten = torch.ops.aten
WINDOW_ROWS = 64  # the `xX'` products grow with its square
LEAST_STEPS = 3
_LEAST_WEIGHTS = 1 << 15  # a smaller layer costs less than the extra calls


@dataclass
class InputLayer:
    """`graph` takes the layer's product as a further input, and gives its gradient in place of the weight's.

    The rest are positions: of the weight, the examples and the batch's first tensor among the inputs, and of the sink.
    """

    graph: Graph
    weight: int
    examples: int
    batch: int
    sink: int
    _sources: Sequence[Tensor] = ()
    _targets: Sequence[Tensor] = ()

    @contextmanager
    def rerouted(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[None]:
        """Have a window read each member's weight from elsewhere, or leave it elsewhere, which saves copying it."""
        self._sources, self._targets = sources, targets
        try:
            yield
        finally:
            self._sources = self._targets = ()

    def windowed(self, program: Program) -> Program:
        """From the program of `graph`, one whose batch holds the rows of several steps. It lists their losses."""

        def bind(inputs: Sequence[Tensor], sinks: Sequence[Tensor], streams: Sequence[Stream]) -> Step:
            weight, (size, outputs) = inputs[self.weight], self.graph.inputs[-1].shape
            x = inputs[self.examples].flatten(2)
            members, weights, own_targets = x.unbind(), weight.unbind(), sinks[self.sink].unbind()
            product, change = weight.new_empty(2, len(x), size, outputs)
            batch = {i: inputs[i][:, :size].contiguous().clone() for i in range(self.batch, len(inputs))}
            places = [place for i, place in batch.items() if i != self.examples]
            parts = [inputs[i].split(size, 1) for i in batch if i != self.examples]
            own_sinks = [change if i == self.sink else sink for i, sink in enumerate(sinks)]
            inner = program([*inputs[: self.batch], *batch.values(), product], own_sinks, streams)
            products, changes = weight.new_empty(2, len(x), x.shape[1], outputs)
            overlaps = weight.new_empty(len(x), x.shape[1], x.shape[1])
            # Each step's views are made once, since making one costs as much as a small product.
            views = []
            for done, *rest in zip(range(0, x.shape[1], size), *parts, strict=True):
                now = slice(done, done + size)
                views.append((products[:, now], overlaps[:, now, :done], changes[:, :done], changes[:, now], rest))

            def step(keep: float, scale: float) -> Tensor:
                sources, targets = self._sources or weights, self._targets or own_targets
                pairs = zip(members, sources, strict=True)
                torch.stack([matrix_product(rows, own.T) for rows, own in pairs], out=products)
                torch.stack([matrix_product(rows, rows.T) for rows in members], out=overlaps)
                losses = []
                for product_at_start, overlap, earlier_changes, own_change, rest in views:
                    torch.baddbmm(product_at_start, overlap, earlier_changes, out=product)
                    for place, part in zip(places, rest, strict=True):
                        place.copy_(part)
                    change.zero_()
                    losses.append(inner(keep, scale))
                    own_change.copy_(change)
                for source, target, own, rows in zip(sources, targets, changes.mT.contiguous(), members, strict=True):
                    # `keep` is 1 in training, and 0 in the trial that asks for the gradient alone.
                    torch.add(matrix_product(own, rows), source, alpha=keep, out=target)
                return torch.stack(losses)

            return step

        return bind


def find_input_layer(graph: Graph, weights: int, batch: int) -> InputLayer | None:
    """The first `weights` of the graph's inputs are trained, and those from `batch` on are the batch."""
    for position, examples in enumerate(graph.inputs[batch:], batch):
        match _readers(graph, examples):
            case [Call(op=aten.addmm.default | aten.mm.default) as forward, Call(op=aten.mm.default) as backward]:
                *bias, x, flipped = forward.args
            case _:
                continue
        weight, gradient = flipped.transposed(), backward.creates[0]
        output_gradient = backward.args[0].transposed()
        if (
            weight in graph.inputs[:weights]
            and weight.device.type == "cpu"
            and weight.size >= _LEAST_WEIGHTS
            and not forward.kwargs
            and x == backward.args[1]
            and x.is_contiguous()
            and (x.shape[0], x.size) == (examples.shape[0], examples.size)
            and _readers(graph, weight) == [forward]
            and not _readers(graph, gradient)
            and graph.outputs.count(gradient) == 1
            and graph.last_writes().get(output_gradient.storage, -1) < graph.calls.index(backward)
        ):
            product = replace(forward.creates[0], storage=_unused_storage(graph))
            addition = Call(aten.add.Tensor if bias else aten.clone.default, (product, *bias), {}, forward.outputs)
            calls = [addition if call is forward else call for call in graph.calls if call is not backward]
            calls = [call for call in calls if gradient.storage not in (value.storage for value in call.reads)]
            outputs = [output_gradient if value == gradient else value for value in graph.outputs]
            rest = Graph([*graph.inputs, product], calls, outputs, graph.constants)
            return InputLayer(rest, graph.inputs.index(weight), position, batch, graph.outputs.index(gradient) - 1)
    return None


def _readers(graph: Graph, value: Value) -> list[Call]:
    """The calls that compute from a value's memory, through any view of it."""
    return [call for call in graph.calls if not call.is_view and value.storage in (v.storage for v in call.reads)]


def _unused_storage(graph: Graph) -> int:
    values = [*graph.inputs, *graph.constants, *(value for call in graph.calls for value in call.creates)]
    return 1 + max(value.storage for value in values)
