"""Turns one client's graph into the graph of a whole cohort, by replaying it on stacked tensors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._functorch.vmap import vmap_impl

from ..trees import leaves, substitute
from .graph import Call, Graph, UnstackableError, Value
from .onednn import onednn_product, suits_onednn
from .patches import CONVOLUTIONS, convolve_patches, suits_patches
from .recording import Recorder, is_random
from .rules import RULES

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_VIEWS_FOR_VMAP = {aten.unsafe_split.Tensor: aten.split.Tensor, aten.alias.default: aten.detach.default}
_PAY_FOR_ONE_MEMBER = ("convolution", "batch_norm", "group_norm", "upsample", "embedding")
_TAKE_ANY_LAYOUT = {aten.mm, aten.addmm, aten.bmm, aten.sum, aten.mean, aten.copy_}


def vectorize(graph: Graph, inputs: Sequence[Tensor], members: int) -> Graph:
    """An input has the members as an added first dimension, or else is shared by them. Outputs are all stacked."""
    recorder = Recorder(inputs)
    with torch.no_grad(), recorder:
        outputs = _Replay(graph, inputs, members, recorder).run()
    return recorder.graph(outputs)


class _Replay:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor], members: int, recorder: Recorder) -> None:
        self._graph, self._members, self._recorder = graph, members, recorder
        self._tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        self._last_writes = graph.last_writes()
        self._uses_patches = suits_patches(graph, members)

    def run(self) -> list[Tensor]:
        for position, call in enumerate(self._graph.calls):
            if not call.writes and all(value is None or value in self._tensors for value in call.outputs):
                continue
            if _is_elementwise(call):
                self._align(call, position)
            results = leaves(self._apply(call))
            if call.is_view and self._last_writes.get(call.reads[0].storage, -1) > position:
                source = self._tensors[call.reads[0]].untyped_storage().data_ptr()
                if any(result.untyped_storage().data_ptr() != source for result in results):
                    raise UnstackableError("the model changes a reshaped tensor in place")
            for value, result in zip(call.outputs, results, strict=False):
                if value is not None and value not in self._tensors:
                    self._tensors[value] = result
                    if value in call.creates and value.storage in self._last_writes and not self._is_stacked(value):
                        self._tensors[value] = self._allocate(value).copy_(result)
        return [self._stacked(value) for value in self._graph.outputs]

    def _apply(self, call: Call) -> Any:
        op, first = call.op, call.outputs[0] if call.outputs else None
        stacked = any(self._is_stacked(value) for value in call.reads)
        if first and op.overloadpacket in _ALLOCATIONS:
            return self._allocate(first)
        if first and op is aten.ones_like.default:
            return torch.ones(first.shape, dtype=first.dtype, device=first.device)
        if first and op in _RESHAPES:
            members = [self._members] if stacked else []
            return self._tensors[call.args[0]].reshape((*members, *first.shape))
        if first and op is aten.div.Scalar and first.storage not in self._last_writes:
            # The gradient of a mean stays a broadcast, which suits whatever layout it meets next.
            source = self._tensors[call.args[0]]
            once = source[tuple(slice(None) if step else slice(1) for step in source.stride())]
            return op(once, call.args[1]).expand_as(source)
        if call.is_view and stacked and len(call.reads) == 1 and self._is_as_recorded(call.reads[0]):
            return [self._window(call.reads[0], view) if view else None for view in call.outputs]
        if stacked and op is aten.as_strided.default:
            raise UnstackableError("the model depends on how a tensor is laid out in memory")
        if stacked and suits_onednn(call):
            return onednn_product(*substitute(call.args, Value, self._stacked))
        if stacked and self._uses_patches and op in CONVOLUTIONS:
            return convolve_patches(op, *substitute(call.args, Value, self._stacked))
        if stacked and self._has_rule(call):
            args, kwargs = substitute((call.args, call.kwargs), Value, self._stacked)
            return RULES[op](self._members, *args, **kwargs)
        if is_random(op) or (stacked and self._members == 1):
            return self._member_by_member(call)
        if not stacked:
            args, kwargs = substitute((call.args, call.kwargs), Value, self._tensors.__getitem__)
            return op(*args, **kwargs)
        if _vmap_knows(_VIEWS_FOR_VMAP.get(op, op)):
            with suppress(RuntimeError, ValueError):
                return self._vmap(call)
        return self._member_by_member(call)

    def _align(self, call: Call, position: int) -> None:
        """Give the operands the layout that a rule gave one of them. On mixed layouts, kernels are ten times slower."""
        innermost = {
            value: _innermost(value.shape, stride)
            for value in call.reads
            if self._is_stacked(value) and value.shape == call.creates[0].shape
            if all(stride := self._tensors[value].stride()[1:])
        }
        moved = [value for value, dim in innermost.items() if dim != _innermost(value.shape, value.stride)]
        for value, dim in innermost.items():
            if moved and dim != innermost[moved[-1]] and self._last_writes.get(value.storage, -1) < position:
                aligned = torch.empty_like(self._tensors[moved[-1]], dtype=value.dtype)
                self._tensors[value] = aligned.copy_(self._tensors[value])

    def _has_rule(self, call: Call) -> bool:
        name = call.op.__name__
        if "pool2d" in name:
            return call.op in RULES and len(call.reads[0].shape) == 4
        if call.op in (aten.nll_loss_forward.default, aten.nll_loss_backward.default):
            return self._members > 1 and any(len(value.shape) == 2 for value in call.reads)
        return call.op in RULES and (self._members > 1 or any(word in name for word in _PAY_FOR_ONE_MEMBER))

    def _vmap(self, call: Call) -> list[Tensor | None]:
        values = list(dict.fromkeys(call.reads))

        def one_member(*tensors: Tensor) -> tuple[Tensor, ...]:
            lookup = dict(zip(values, tensors, strict=True))
            args, kwargs = substitute((call.args, call.kwargs), Value, lookup.__getitem__)
            results = leaves(_VIEWS_FOR_VMAP.get(call.op, call.op)(*args, **kwargs))
            return tuple(result for result, value in zip(results, call.outputs, strict=False) if value)

        dims = tuple(0 if self._is_stacked(value) else None for value in values)
        # This is all that `torch.vmap` does, but for importing torch._dynamo in some versions.
        results = iter(vmap_impl(one_member, dims, 0, "error", None, *(self._tensors[value] for value in values)))
        return [next(results) if value else None for value in call.outputs]

    def _member_by_member(self, call: Call) -> list[Tensor | None]:
        rows = [self._one_member(call, member) for member in range(self._members)]
        self._recorder.member = None
        results: list[Tensor | None] = []
        for value, column in zip(call.outputs, zip(*rows, strict=True), strict=False):
            if value is None or value in self._tensors:
                results.append(None)
            else:
                results.append(column[0].unsqueeze(0) if self._members == 1 else torch.stack(column))
        return results

    def _one_member(self, call: Call, member: int) -> list[Any]:
        # Random numbers are drawn in memory order, and some kernels count on the layout that PyTorch arranged for them.
        any_layout = call.is_view or torch.Tag.pointwise in call.op.tags or call.op.overloadpacket in _TAKE_ANY_LAYOUT
        own = {value: self._stacked(value)[member] for value in call.reads}
        arranged = own if any_layout and not is_random(call.op) else {v: _as_recorded(v, t) for v, t in own.items()}
        args, kwargs = substitute((call.args, call.kwargs), Value, arranged.__getitem__)
        self._recorder.member = member
        results = leaves(call.op(*args, **kwargs))
        for value in call.writes:
            if arranged[value] is not own[value]:
                own[value].copy_(arranged[value])
        return results

    def _is_as_recorded(self, value: Value) -> bool:
        return value.has_strides(self._tensors[value].stride()[1:])

    def _window(self, source: Value, view: Value) -> Tensor:
        """Any view of a stacked tensor whose members are laid out as they were recorded."""
        tensor = self._tensors[source]
        offset = tensor.storage_offset() + view.offset - source.offset
        return tensor.as_strided((self._members, *view.shape), (tensor.stride(0), *view.stride), offset)

    def _allocate(self, value: Value) -> Tensor:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride, strict=True))
        shape, stride = (self._members, *value.shape), (max(extent, 1), *value.stride)
        return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)

    def _is_stacked(self, value: Value) -> bool:
        return self._tensors[value].dim() > len(value.shape)

    def _stacked(self, value: Value) -> Tensor:
        tensor = self._tensors[value]
        return tensor if self._is_stacked(value) else tensor.expand(self._members, *value.shape)


@cache
def _vmap_knows(op: Any) -> bool:
    """For any other operation vmap loops over the members too, but prints a warning."""
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def _is_elementwise(call: Call) -> bool:
    """Not every activation's backward pass has the tag."""
    is_tagged = torch.Tag.pointwise in call.op.tags
    return len(call.creates) == 1 and (is_tagged or call.op.__name__.endswith("_backward.default"))


def _innermost(shape: Sequence[int], stride: Sequence[int]) -> int | None:
    """The dimension along which a tensor's elements are adjacent."""
    return next((dim for dim, size in enumerate(shape) if stride[dim] == 1 and size > 1), None)


def _as_recorded(value: Value, tensor: Tensor) -> Tensor:
    if value.has_strides(tensor.stride()) or 0 in value.stride:
        return tensor
    return tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)
