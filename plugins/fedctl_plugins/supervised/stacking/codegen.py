"""Writes a cohort's graph out as a plain Python function over fixed tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from .accumulation import accumulation, sink_like
from .graph import Call, Code, Graph, UnstackableError, Value
from .streams import Stream

aten = torch.ops.aten

Step = Callable[[float, float], Tensor]
"""`step(keep, scale)` sets each sink to `keep * sink + scale * gradient`.

It returns a row for each member: the mean loss of its batch, and how many things that is the mean of.
"""


# These take the same arguments as their operators, and are quicker to call.
_BINDINGS = {
    getattr(getattr(aten, name), overload or "default"): getattr(torch, name)
    for name, _, overload in (
        entry.partition(".")
        for entry in (
            *("mm", "addmm", "bmm", "baddbmm", "relu", "relu_", "tanh", "sigmoid", "clone", "sum.dim_IntList"),
            *("_log_softmax", "_log_softmax_backward_data", "add.Tensor", "mul.Tensor", "div.Tensor", "ne.Scalar"),
        )
    )
}


class Program(Protocol):
    def __call__(self, inputs: Sequence[Tensor], sinks: Sequence[Tensor], streams: Sequence[Stream]) -> Step:
        """Bind contiguous tensors. Sinks may be the weights themselves, which makes the step an SGD update."""


def generate(graph: Graph, weights: int) -> Program:
    """`graph` returns the loss and then gradients. Its first `weights` inputs may be bound as sinks too."""
    loss, *gradients = graph.outputs
    if {value.storage for value in gradients} & {value.storage for value in graph.inputs[:weights]}:
        raise UnstackableError("a parameter serves as a gradient")
    sinks = [sink_like(-1 - number, gradient) for number, gradient in enumerate(gradients)]
    calls = _without_dead_code(graph, graph.calls, [loss, *gradients])
    calls += accumulation(replace(graph, calls=calls), sinks, gradients, weights)
    return _Writer(graph, sinks).write(_without_dead_code(graph, calls, [loss, *sinks]), loss)


def _without_dead_code(graph: Graph, calls: list[Call], needed: list[Value]) -> list[Call]:
    live = {value.storage for value in graph.inputs + needed}
    kept = []
    for call in reversed(calls):
        if call.member is not None or any(value.storage in live for value in call.creates + call.writes):
            live.update(value.storage for value in call.reads)
            kept.append(call)
    return kept[::-1]


class _Writer:
    """Any chain of views becomes one `as_strided`, made ahead of the step if it looks at a bound tensor."""

    def __init__(self, graph: Graph, sinks: list[Value]) -> None:
        self._globals: dict[str, Any] = {}
        self._prologue: list[str] = []
        self._body: list[str] = []
        self._names: dict[Value, str] = {}
        self._names_by_storage: dict[int, list[str]] = defaultdict(list)
        self._roots: dict[int, Value] = {}
        for source, values in (("inputs", graph.inputs), ("sinks", sinks)):
            for position, value in enumerate(values):
                self._prologue.append(f"{self._name_root(value)} = {source}[{position}]")
        for value, tensor in graph.constants.items():
            self._prologue.append(f"{self._name_root(value)} = {self._global(tensor)}")
        self._bound = set(self._roots)

    def write(self, calls: list[Call], result: Value) -> Program:
        last_uses = {value.storage: call for call in calls for value in call.reads + call.creates}
        written = {value.storage for call in calls for value in call.writes}
        for call in calls:
            arguments = [self._source(arg) for arg in call.args]
            arguments += [f"{key}={self._source(arg)}" for key, arg in call.kwargs.items()]
            if call.member is None:
                function = _BINDINGS.get(call.op) or getattr(call.op, "op", call.op)
                expression = f"{self._global(function)}({', '.join(arguments)})"
            else:
                expression = f"streams[{call.member}].draw({self._global(call.op)}, {', '.join(arguments)})"
            targets = [self._name_root(value) if value and value in call.creates else "_" for value in call.outputs]
            returns_list = call.creates and str(call.op._schema.returns[0].type).startswith("List")
            assignment = f"{', '.join(targets)}{',' if returns_list else ''} = " if call.creates else ""
            if not call.reads and call.member is None and written.isdisjoint(v.storage for v in call.creates):
                self._prologue.append(assignment + expression)
                self._bound.update(value.storage for value in call.creates)
                continue
            self._body.append(assignment + expression)
            touched = {value.storage for value in call.reads + call.creates} - self._bound - {result.storage}
            self._release({storage for storage in touched if last_uses[storage] is call})
        self._body.append(f"return {self._source(result)}")
        lines = [*self._prologue, "def step(keep, scale):", *(f"    {line}" for line in self._body), "return step"]
        source = "\n    ".join(["def bind(inputs, sinks, streams):", *lines])
        exec(compile(source, "<stacked step>", "exec"), self._globals)
        program: Program = self._globals["bind"]
        return program

    def _release(self, storages: set[int]) -> None:
        # Memory freed early is reused while it is still in the cache.
        if storages:
            self._body.append(
                "del " + ", ".join(name for storage in storages for name in self._names_by_storage[storage])
            )

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"t{len(self._names)}"
            self._names_by_storage[value.storage].append(self._names[value])
        return self._names[value]

    def _name_root(self, value: Value) -> str:
        self._roots.setdefault(value.storage, value)
        return self._name(value)

    def _global(self, item: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = item
        return name

    def _source(self, arg: Any) -> str:
        if isinstance(arg, Code):
            return arg
        if isinstance(arg, list | tuple) and any(isinstance(item, Value) for item in arg):
            return f"[{', '.join(self._source(item) for item in arg)}]"
        if not isinstance(arg, Value):
            return self._global(arg)
        if arg not in self._names:
            root = self._roots[arg.storage]
            base, bound = self._names[root], arg.storage in self._bound
            offset = f"{base}.storage_offset() + {arg.offset - root.offset}" if bound else arg.offset
            line = f"{self._name(arg)} = {base}.as_strided({arg.shape}, {arg.stride}, {offset})"
            (self._prologue if bound else self._body).append(line)
        return self._names[arg]
