"""Tasks and replies as they travel. The model's flat buffers are streamed in place; the rest is a stored value."""

import hashlib
import json
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedctl import Allocator, FilteredReply, FLModel, Layout, Outcome, Params, Store, checked_result
from fedctl_plugins.network import wire
from fedctl_plugins.network.protocol import ReplyHeader, Request, TaskHeader, check_json_size

_REPLY_FIELDS = ("params", "optimizer_params", "metrics", "metric_weights", "meta", "extras", "num_samples")
_described: "weakref.WeakKeyDictionary[Layout, tuple[bytes, str]]" = weakref.WeakKeyDictionary()


def _description(layout: Layout) -> tuple[bytes, str]:
    """As JSON, and the digest of that."""
    if layout not in _described:
        rows = json.dumps(layout.to_json(), separators=(",", ":")).encode()
        check_json_size("the names and shapes of its model's tensors take", len(rows))
        _described[layout] = rows, hashlib.sha256(rows).hexdigest()
    return _described[layout]


class ModelParcel:
    """A task's model, ready for any thread to send. ``base`` is None unless it has tensors."""

    def __init__(self, model: FLModel) -> None:
        """Raises ValueError if it is past a limit."""
        self.model = model
        self.base = model.params.narrowed() if model.params else None
        self.layout_digest: str | None
        self._rows, self.layout_digest = _description(self.base.layout) if self.base else (b"", None)
        self.flats, self.fixed = (self.base.flats, self.base.fixed_flats) if self.base else ([], [])
        self.fixed_digest: str | None = None
        rest = {**model.to_value(), "base": None, "params_type": None, "params": None if self.base else model.params}
        self.items, self._following = wire.listed(wire.flattened([rest, model.params_type]), self.fixed)

    def messages(self, header: TaskHeader, held: Request) -> Iterator[bytes]:
        yield header.encode()
        if header.layout not in (None, held.layout):
            yield self._rows
        fixed = self.fixed if header.fixed != held.fixed else []
        yield from wire.chunks_of([*self.flats, *fixed, *self._following])


class ModelReader:
    """A site's end. It keeps the last layout and frozen tensors, at first its own model's, so that they travel once."""

    def __init__(self, initial: Params, allocator: Allocator) -> None:
        self._allocator, self._layout = allocator, initial.layout
        self._keep_fixed(initial)
        self.held = Request(fixed=wire.digest_of(initial.fixed_flats) if initial.fixed_flats else None)

    def _keep_fixed(self, params: Params) -> None:
        self._fixed = params.stores()[1]
        self._owner = Params.assemble(params.layout, None, self._fixed)  # so that whoever writes gets a copy

    def read(self, header: TaskHeader, messages: Iterator[bytes]) -> FLModel:
        """Raises EOFError if the messages end early, and any other exception for a malformed task."""
        params = None if header.layout is None else self._empty(header, messages)
        flats, fixed = (params.writable_flats(), params.fixed_flats) if params else ([], [])
        is_new = bool(fixed) and header.fixed != self.held.fixed
        tensors, following = wire.room_for(header.items, fixed)
        wire.fill([*flats, *(fixed if is_new else ()), *following], messages)
        del flats  # a live view would cost every snapshot a copy
        if params and is_new:
            self._keep_fixed(params)
            self.held.fixed = header.fixed
        rest, params_type = wire.restored(tensors, self._allocator)
        return FLModel.from_value({**rest, "params_type": params_type, "params": params or rest["params"]}).snapshot()

    def _empty(self, header: TaskHeader, messages: Iterator[bytes]) -> Params:
        if header.layout != self.held.layout:
            if (rows := next(messages, None)) is None:
                raise EOFError
            self._layout, self.held.layout = Layout.from_json(json.loads(rows)), header.layout
        layout, fixed = self._layout, None
        if layout.fixed_groups:
            fixed = self._fixed if header.fixed == self.held.fixed else Store(layout.fixed_groups, self._allocator)
            if fixed is None or fixed.groups != layout.fixed_groups:
                raise ValueError("its frozen tensors are not those that this site holds")
        return Params.assemble(layout, Store(layout.groups, self._allocator), fixed)


@dataclass
class ReplyParcel:
    """Can be sent any number of times."""

    header: ReplyHeader
    tensors: Sequence[Tensor] = ()
    owner: Params | None = None  # keeps the tensors from being written to

    @classmethod
    def of(
        cls, header: ReplyHeader, result: FLModel, base: Params | None, filtered: FilteredReply | None, deltas: bool
    ) -> "ReplyParcel":
        """Raises ValueError if it is past a limit."""
        fields, params = {name: getattr(result, name) for name in _REPLY_FIELDS}, None
        if base and result.params is not None:
            fields["params"] = None
            params, header.flats = (result.params - base, "DIFF") if deltas else (result.params, "FULL")
        value = [fields, filtered and filtered.to_value()]
        header.items, following = wire.listed(wire.flattened(value), base.fixed_flats if base else [])
        return cls(header, [*(params.flats if params else ()), *following], params)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Upload:
    """The server's end of a reply. Nothing is allocated before ``receive``, and ``nbytes`` says how much that takes."""

    def __init__(self, message: bytes, sent: ModelParcel, max_extra_bytes: int) -> None:
        """Raises ValueError for a malformed or oversized reply."""
        self._header, self._sent = ReplyHeader.model_validate_json(message), sent
        self._max_extra_bytes = max_extra_bytes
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
        header = self._header
        if header.error is not None:
            return Outcome(task, error=header.error)
        fields, filtered = wire.restored(self._tensors, allocator)
        reply = FLModel(**{name: fields[name] for name in _REPLY_FIELDS})
        if not all(isinstance(name, str) for name in reply.metrics or ()):
            raise ValueError("its metrics are not named by strings")
        base = self._sent.base
        if filters and (reply.extras or (base and (self._params or reply.params) is not None)):
            raise ValueError("it has not been through the job's filters")
        if filtered is not None:
            FilteredReply.from_value(filtered).put_into(reply, base, filters, self._max_extra_bytes // 4)
        elif self._params is not None and base is not None:
            reply.params = base.patched(self._params) if header.flats == "DIFF" else self._params
        try:
            result = checked_result(reply, base)
        except ValueError as error:
            return Outcome(task, error=str(error))
        return Outcome(task, result, header.state.encode() if header.state else None, self.nbytes)
