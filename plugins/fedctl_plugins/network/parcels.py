"""Tasks and replies as they travel. The model's flat buffers are streamed in place; the rest is a stored value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedctl import (
    Allocator,
    FilteredUpdate,
    FLModel,
    Layout,
    Outcome,
    Params,
    checked_result,
    from_tensors,
    to_tensors,
)
from fedctl_plugins.network import wire
from fedctl_plugins.network.protocol import ReplyHeader, TaskHeader

_REPLY_FIELDS = ("params", "optimizer_params", "metrics", "meta", "extras", "num_samples")


class ModelParcel:
    """A task's model, ready for any thread to send. ``base`` is None unless it has tensors."""

    def __init__(self, model: FLModel) -> None:
        self.model = model
        self.base = model.params.narrowed() if model.params else None
        self.layout = self.base.layout.to_json() if self.base else None
        self.flats, self.fixed = (self.base.flats, self.base.fixed_flats) if self.base else ([], [])
        self.digest: str | None = None
        rest = {**model.to_value(), "base": None, "params_type": None, "params": None if self.base else model.params}
        self.items, self._following = wire.listed(to_tensors([rest, model.params_type]), self.fixed)

    def messages(self, header: TaskHeader) -> Iterator[bytes]:
        yield header.encode()
        yield from wire.chunks_of([*self.flats, *(self.fixed if header.sends_fixed else ()), *self._following])


class ModelReader:
    """A site's end. It keeps the last frozen tensors, starting with those of its own model, so they travel once."""

    def __init__(self, initial: Params, allocator: Allocator) -> None:
        self._allocator = allocator
        self._last = initial if initial.fixed_flats else None
        self.digest = wire.digest_of(initial.fixed_flats) if self._last else None

    def read(self, header: TaskHeader, chunks: Iterator[bytes]) -> FLModel:
        params = None if header.layout is None else self._empty(Layout.from_json(header.layout), header.sends_fixed)
        flats, fixed = (params.writable_flats(), params.fixed_flats) if params else ([], [])
        tensors, following = wire.room_for(header.items, fixed)
        wire.fill([*flats, *(fixed if header.sends_fixed else ()), *following], chunks)
        del flats  # a live view would cost every snapshot a copy
        if params and fixed:
            self._last, self.digest = params.snapshot(), header.fixed
        rest, params_type = from_tensors(tensors, self._allocator)
        return FLModel.from_value({**rest, "params_type": params_type, "params": params or rest["params"]})

    def _empty(self, layout: Layout, with_fixed: bool) -> Params:
        empty = Params.pack(layout, {}, self._allocator)
        if with_fixed or not layout.fixed_groups:
            return empty
        assert self._last is not None
        return Params.assemble(layout, empty.stores()[0], self._last.stores()[1])


@dataclass
class ReplyParcel:
    """Can be sent any number of times."""

    header: ReplyHeader
    tensors: Sequence[Tensor] = ()
    owner: Params | None = None  # keeps the tensors from being written to

    @classmethod
    def of(
        cls, header: ReplyHeader, result: FLModel, base: Params | None, filtered: FilteredUpdate | None, deltas: bool
    ) -> "ReplyParcel":
        fields, params = {name: getattr(result, name) for name in _REPLY_FIELDS}, None
        if base and result.params is not None:
            fields["params"] = None
            if filtered is None:
                params, header.flats = (result.params - base, "DIFF") if deltas else (result.params, "FULL")
        value = [fields, filtered and [filtered.weights, filtered.statistics]]
        header.items, following = wire.listed(to_tensors(value), base.fixed_flats if base else [])
        return cls(header, [*(params.flats if params else ()), *following], params)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Upload:
    """The server's end of a reply. Nothing is allocated before ``receive``, and ``nbytes`` says how much that takes."""

    def __init__(self, message: bytes, sent: ModelParcel, max_extra_bytes: int) -> None:
        """Raises ValueError for a malformed or oversized reply."""
        self._header, self._sent = ReplyHeader.model_validate_json(message), sent
        self._params: Params | None = None
        self._tensors: dict[str, Tensor] = {}
        self.nbytes = wire.size_listed(self._header.items, sent.fixed)
        if self.nbytes > max_extra_bytes:
            raise ValueError(
                f"it holds {self.nbytes} bytes beside the model, and the limit is {max_extra_bytes}; "
                "see executor.max_extras_mb"
            )
        if self._header.flats is not None:
            if sent.base is None:
                raise ValueError("it holds a model's buffers, but its task had no model")
            self.nbytes += sent.base.nbytes

    def receive(self, chunks: Iterator[bytes]) -> None:
        if self._header.flats is not None and self._sent.base is not None:
            self._params = self._sent.base.empty_like()
        self._tensors, following = wire.room_for(self._header.items, self._sent.fixed)
        wire.fill([*(self._params.writable_flats() if self._params else ()), *following], chunks)
        if next(chunks, None) is not None:
            raise ValueError("it is longer than its header says")

    def outcome(self, task: int, filters: Sequence[Any], allocator: Allocator) -> Outcome:
        """Raises any exception for a malformed reply. One that is well formed but unusable is its site's error."""
        header, notes = self._header, [(str(level), message) for level, message in self._header.notes]
        if header.error is not None:
            return Outcome(task, error=header.error, notes=notes)
        fields, filtered = from_tensors(self._tensors, allocator)
        reply = FLModel(**{name: fields[name] for name in _REPLY_FIELDS})
        if not all(isinstance(name, str) for name in reply.metrics or ()):
            raise ValueError("its metrics are not named by strings")
        base = self._sent.base
        if filtered is not None and base is not None:
            reply.params = FilteredUpdate(*filtered).decode(base, filters)
        elif filters and base and (self._params or reply.params) is not None:
            raise ValueError("it has not been through the job's filters")
        elif self._params is not None and base is not None:
            reply.params = base.patched(self._params) if header.flats == "DIFF" else self._params
        try:
            result = checked_result(reply, base)
        except ValueError as error:
            return Outcome(task, error=str(error), notes=notes)
        return Outcome(task, result, header.state.encode() if header.state else None, self.nbytes, notes=notes)
