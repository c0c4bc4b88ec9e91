"""Records the operations that PyTorch dispatches, and refuses whatever a replay would get wrong.

`make_fx` does a similar job, but is too slow to run for every shape and imports `torch._dynamo`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..trees import leaves, substitute
from .cost import too_large
from .graph import Call, Graph, UnstackableError, Value

aten = torch.ops.aten

# These update their running statistics although their schemas do not say so.
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
_FUSED_RECURRENT = {aten.mkldnn_rnn_layer, aten._cudnn_rnn, aten.miopen_rnn}
_VIEW_FORMS = {
    aten.as_strided_.default: aten.as_strided.default,
    aten.detach_.default: aten.detach.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
_READS_VALUES = "tensor values steer the model's Python code or decide a shape"
# Ways to a tensor's values that bypass the dispatcher.
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "apply_"}
_ESCAPES |= {"__bool__", "__float__", "__index__", "__int__"}
_BUILD_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}


class Recorder(TorchDispatchMode):
    """While active, notes every operation as a function of `inputs`. Any other tensor is a constant.

    It keeps every tensor that is made, so it gives up as soon as they take more than `most_bytes`.
    """

    def __init__(self, inputs: Sequence[Tensor], most_bytes: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.member: int | None = None
        self.refusal: str | None = None
        self._most_bytes = most_bytes
        self._nbytes = 0
        self._calls: list[Call] = []
        self._constants: dict[Value, Tensor] = {}
        self._storages: dict[int, int] = {}
        self._known: set[Value] = set()
        self._alive: list[Tensor] = []  # so that no storage's address is used twice
        self._inputs = [self._define(tensor) for tensor in inputs]
        self._varying = {value.storage for value in self._inputs}
        self._fixed: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        if self.refusal:  # the model may have caught the exception
            raise UnstackableError(self.refusal)
        values = [self._look_up(tensor) for tensor in outputs]
        return Graph(self._inputs, self._calls, values, self._constants)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise UnstackableError(reason)

    def varies(self, tensor: Tensor) -> bool:
        return self._storages.get(_address(tensor)) in self._varying

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # the guard is for the model's code
            return self._note(op, args, kwargs or {})

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        noted_args, noted_kwargs = substitute((args, kwargs), Tensor, self._look_up)
        result = op(*args, **kwargs)
        outputs = [self._define(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves(result)]
        writes = _written(op, noted_args, noted_kwargs)
        call = Call(op, noted_args, noted_kwargs, outputs, writes, self.member if is_random(op) else None)
        varies = is_random(op) or any(value.storage in self._varying for value in call.reads)
        self._check(call, varies)
        self._nbytes += sum(value.nbytes for value in call.creates)
        if self._nbytes > self._most_bytes:
            self.refuse(too_large(self._nbytes))
        if varies:
            self._varying.update(value.storage for value in call.creates + writes)
        if torch.Tag.inplace_view in op.tags:
            call.op = _VIEW_FORMS.get(op) or self.refuse(f"the model uses {op}")
        self._calls.append(call)
        return result

    def _check(self, call: Call, varies: bool) -> None:
        op = call.op
        if op.overloadpacket in _FUSED_RECURRENT:
            self.refuse("the model has a fused recurrent layer")
        if op.namespace not in ("aten", "prim", "mkldnn") or op.overloadpacket is aten.set_:
            self.refuse(f"the model uses {op}")
        if varies and _depends_on_values(call):
            self.refuse(f"{_READS_VALUES} ({op})")
        if any(value.storage in self._fixed for value in call.writes):
            self.refuse("the model changes a tensor that is not in its state_dict")
        if any(isinstance(leaf, torch.Generator) for leaf in leaves((call.args, call.kwargs))):
            self.refuse("the model draws from a generator of its own")
        if call.is_view and any(value and value.dtype != call.reads[0].dtype for value in call.outputs):
            self.refuse("the model reinterprets a tensor as another dtype")

    def _describe(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided or tensor.is_complex() or type(tensor) not in (Tensor, torch.nn.Parameter):
            self.refuse("the model uses sparse, complex or subclassed tensors")
        storage = self._storages.setdefault(_address(tensor), len(self._storages))
        offset = int(tensor.storage_offset())
        return Value(storage, tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device)

    def _define(self, tensor: Tensor) -> Value:
        value = self._describe(tensor)
        self._known.add(value)
        self._alive.append(tensor)
        return value

    def _look_up(self, tensor: Tensor) -> Value:
        storages = len(self._storages)
        value = self._describe(tensor)
        if value not in self._known:
            if tensor.requires_grad or (value.storage < storages and value.storage not in self._fixed):
                self.refuse("the model reaches a trained tensor other than through its state_dict")
            self._constants[self._define(tensor)] = tensor
            self._fixed.add(value.storage)
        return value


class EscapeGuard(TorchFunctionMode):
    """Refuses the reads and writes of tensors that a `Recorder` cannot see."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if any(isinstance(leaf, Tensor) and self._recorder.varies(leaf) for leaf in leaves(_read_unseen(name, args))):
            self._recorder.refuse(f"{_READS_VALUES} ({name})")
        if name == "__set__" and getattr(func, "__self__", None) is Tensor.data:
            self._recorder.refuse("the model assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))


def _read_unseen(name: str, args: tuple[Any, ...]) -> Any:
    """The arguments whose values a function reads without the dispatcher."""
    if name == "tensor_split":
        return args[1:]
    if name in _BUILD_FROM_LISTS:  # a tuple of indices is a list only in what it nests
        parts = args[1] if name.endswith("item__") and isinstance(args[1], tuple) else args
        return [part for part in parts if isinstance(part, list | tuple)]
    return args if name in _ESCAPES else ()


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _depends_on_values(call: Call) -> bool:
    if call.op is aten.index.Tensor:
        return any(index and index.dtype in (torch.bool, torch.uint8) for index in call.args[1])
    tags = call.op.tags
    tagged = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    only_inspects = not any(call.outputs) and not call.writes and call.op.namespace == "aten"  # such as an assertion
    return tagged or call.op.overloadpacket is aten._pack_padded_sequence or only_inspects


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in op.tags:
        return []
    arguments = enumerate(op._schema.arguments)
    return [(position, arg.name) for position, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def _written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Value]:
    targets = [
        args[position] if position < len(args) else kwargs.get(name) for position, name in _written_arguments(op)
    ]
    if op.overloadpacket in _BATCH_NORMS and args[5]:
        targets += args[3:5]
    return [leaf for leaf in leaves(targets) if isinstance(leaf, Value)]
