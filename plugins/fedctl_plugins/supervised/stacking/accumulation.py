"""The end of a step, which sets each sink to `keep * sink + scale * gradient`.

A gradient that is a matrix product, or a few rows of a large table, is added without ever being stored.
"""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from .graph import Call, Code, Graph, Value

aten = torch.ops.aten
_SCALES = {"beta": Code("keep"), "alpha": Code("scale")}
_LEAST_ROWS_PER_INDEX = 16  # finding the rows of a smaller table costs more than a pass over all of it


def sink_like(storage: int, like: Value) -> Value:
    return replace(like, storage=storage, stride=like.contiguous_stride(), offset=0)


def accumulation(graph: Graph, sinks: list[Value], gradients: list[Value], weights: int) -> list[Call]:
    """The calls to put after the graph's. Its first `weights` inputs may be bound as the sinks."""
    sources = {value.storage: (position, call) for position, call in enumerate(graph.calls) for value in call.creates}
    uses = Counter(value.storage for value in gradients + [value for call in graph.calls for value in call.reads])
    last_writes = graph.last_writes() | {value.storage: len(graph.calls) for value in graph.inputs[:weights]}

    def fused(sink: Value, gradient: Value) -> Call | None:
        if gradient.storage not in sources or uses[gradient.storage] > 1:
            return None
        position, call = sources[gradient.storage]
        is_stale = any(last_writes.get(value.storage, -1) >= position for value in call.reads)
        if is_stale or gradient.size != call.creates[0].size:
            return None
        if call.op is aten.embedding_dense_backward.default:
            return _fused_rows(call, sink, gradient)
        return _fused_product(call, sink, gradient) if call.op in (aten.mm.default, aten.bmm.default) else None

    calls = [fused(sink, gradient) for sink, gradient in zip(sinks, gradients, strict=True)]
    targets, rest = ([v for v, call in zip(values, calls, strict=True) if not call] for values in (sinks, gradients))
    if targets:
        calls.append(Call(accumulate, (targets, rest, *_SCALES.values()), {}, [], targets))
    return [call for call in calls if call]


def _fused_product(call: Call, sink: Value, gradient: Value) -> Call | None:
    product, (a, b) = call.creates[0], call.args
    if not gradient.is_contiguous():
        product, a, b = product.transposed(), b.transposed(), a.transposed()
        if (gradient.shape[1:], gradient.stride[1:]) != (product.shape[-2:], product.stride[-2:]):
            return None
    target = sink_like(sink.storage, product)
    return Call(Tensor.addmm_ if call.op is aten.mm.default else Tensor.baddbmm_, (target, a, b), _SCALES, [], [target])


def _fused_rows(call: Call, sink: Value, gradient: Value) -> Call | None:
    changes, rows, size, _, scales_by_count = call.args
    is_worthwhile = sink.device.type == "cpu" and size >= _LEAST_ROWS_PER_INDEX * rows.size
    if scales_by_count or not is_worthwhile or not gradient.is_contiguous():
        return None
    target = sink_like(sink.storage, call.creates[0])
    return Call(_accumulate_rows, (target, rows, changes, *_SCALES.values()), {}, [], [target])


def accumulate(sinks: list[Tensor], gradients: list[Tensor], keep: float, scale: float) -> None:
    _shrink(sinks, keep)
    torch._foreach_add_(sinks, gradients, alpha=scale)


def _accumulate_rows(sink: Tensor, rows: Tensor, changes: Tensor, keep: float, scale: float) -> None:
    _shrink([sink], keep)
    # Added to a weight one by one, a common word's many small changes would be lost to rounding.
    distinct, places = rows.unique(return_inverse=True)
    sink.index_add_(0, distinct, aten.embedding_dense_backward(changes, places, len(distinct), -1, False), alpha=scale)


def _shrink(sinks: list[Tensor], keep: float) -> None:
    if keep == 0:
        torch._foreach_zero_(sinks)
    elif keep != 1:
        torch._foreach_mul_(sinks, keep)
