"""Compares a trial of a recorded or stacked step with the ordinary one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..trees import leaves, substitute
from .graph import Call, Graph, UnstackableError, Value
from .streams import Stream

_NEGLIGIBLE_SHARE = 1e-2
_NEGLIGIBLE_BUFFER = 1e-3


class Trial(NamedTuple):
    """What a forward and backward pass gave, and what it left in the buffers and the generators.

    `loss` holds the batch's mean loss, and how many things that is the mean of.
    """

    loss: Tensor
    gradients: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]
    stream: Stream


def difference(got: Trial, right: Trial, tolerance: float) -> str | None:
    """What differs by more than this share of its size, if anything does."""
    check_trained(got.gradients, right.gradients)
    if not right.loss[1]:
        raise UnstackableError("no label counts in the examples that it is tried on")
    sizes = {name: _norm(gradient) for name, gradient in right.gradients.items()}
    # A gradient that is zero in theory, such as that of a bias before a normalisation, is all rounding.
    floor = _NEGLIGIBLE_SHARE * max(sizes.values())
    agreements = {
        "the random numbers it draws": got.stream.is_level_with(right.stream),
        "the loss": all(map(_is_close, got.loss, right.loss, (tolerance, tolerance))),
        **{
            f"the gradient of {name}": _norm(got.gradients[name] - gradient) <= tolerance * max(sizes[name], floor)
            for name, gradient in right.gradients.items()
        },
        **{
            name: _is_close(got.buffers[name], buffer, tolerance, _NEGLIGIBLE_BUFFER)
            for name, buffer in right.buffers.items()
        },
    }
    return next((what for what, agrees in agreements.items() if not agrees), None)


def check_same(got: Trial, right: Trial, tolerance: float) -> None:
    if what := difference(got, right, tolerance):
        raise UnstackableError(f"a trial step differs from the ordinary one in {what}")


def check_trained(names: Iterable[str], expected: Iterable[str]) -> None:
    if list(names) != list(expected):
        raise UnstackableError("which parameters are trained differs from step to step")


def run_graph(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a graph's calls, made one by one just as they were recorded."""
    tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    with torch.no_grad():
        for call in graph.calls:
            args, kwargs = substitute((call.args, call.kwargs), Value, tensors.__getitem__)
            results = leaves(call.op(*args, **kwargs))
            tensors.update((value, result) for value, result in zip(call.outputs, results, strict=False) if value)
    return [tensors[value] for value in graph.outputs]


def in_float64(graph: Graph) -> Graph:
    """The same calls, with every floating-point tensor in double precision."""

    def widen(item: Value | torch.dtype) -> Value | torch.dtype:
        if isinstance(item, Value):
            return replace(item, dtype=torch.float64) if item.dtype.is_floating_point else item
        return torch.float64 if item.is_floating_point else item

    def widened(call: Call) -> Call:
        kwargs = call.kwargs
        if call.creates and any(
            argument.name == "dtype" and argument.kwarg_only for argument in call.op._schema.arguments
        ):
            kwargs = {**kwargs, "dtype": call.creates[0].dtype}  # left out, it would be the default one
        parts = substitute((call.args, kwargs, call.outputs, call.writes), (Value, torch.dtype), widen)
        args, kwargs, outputs, writes = parts
        return Call(call.op, args, kwargs, outputs, writes, call.member)

    inputs, outputs, constants = substitute((graph.inputs, graph.outputs, list(graph.constants)), Value, widen)
    values = map(as_float64, graph.constants.values())
    return Graph(inputs, list(map(widened, graph.calls)), outputs, dict(zip(constants, values, strict=True)))


def as_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double() if tensor.is_floating_point() else tensor


def _is_close(got: Tensor, right: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    if torch.equal(got, right):
        return True
    return right.is_floating_point() and _norm(got - right) <= tolerance * max(_norm(right), floor)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach()))
