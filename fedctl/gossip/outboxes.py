"""Each learner's latest message, in flat buffers on the model's device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedctl.gossip.mixing import mix
from fedctl.layout import Layout, Role
from fedctl.params import Params
from fedctl.store import ALIGNMENT, Store, allocator_for

Model = nn.Module | Mapping[str, Tensor]


def _tensors_of(model: Model) -> Mapping[str, Tensor]:
    return model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model


class _Slice:
    def __init__(self, memory: Tensor) -> None:
        self._memory = memory

    def tensor(self) -> Tensor:
        return self._memory


class Outboxes:
    """On CUDA a call only queues work, on the caller's stream. Events make streams wait for each other."""

    def __init__(self, model: Model, size: int) -> None:
        tensors = _tensors_of(model)
        if len(devices := {tensor.device for tensor in tensors.values()}) != 1:
            raise ValueError(f"the model's tensors must lie on one device, but they lie on {len(devices)}")
        if isinstance(model, Params):
            self._layout = model.layout
        else:
            self._layout = Layout.of_module(model) if isinstance(model, nn.Module) else Layout.of_tensors(model)
        self.device, self._size, layout = devices.pop(), size, self._layout
        self._slots = {name: s for name, s in layout.slots.items() if not s.fixed and name not in layout.aliases}
        self._stride = (layout.nbytes // ALIGNMENT + len(layout.groups) + 1) * ALIGNMENT
        self.host_bytes = size * self._stride if self.device.type == "cpu" else 0
        self._memory = torch.empty(size * self._stride - self.host_bytes, dtype=torch.uint8, device=self.device)
        self._written: list[Any] = []
        self._read: list[Any] = []
        if self.device.type == "cuda":
            for events in (self._written, self._read):
                events += [torch.cuda.Event(interprocess=True) for _ in range(size)]
                for rank in range(size):  # the first record ties an event to its device
                    self._record(events, rank)

    def open(self, shared: memoryview) -> None:
        """``shared`` holds ``host_bytes``."""
        memory = torch.frombuffer(shared, dtype=torch.uint8) if self.host_bytes else self._memory
        allocator, layout = allocator_for(self.device), self._layout
        stores = [Store(layout.groups, allocator, _Slice(part), borrowed=True) for part in memory.split(self._stride)]
        self._messages = [Params.assemble(layout, store) for store in stores]
        self._views = [self._split(message) for message in self._messages]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_messages", "_views")}
        return state | {"_memory": None} if self.host_bytes else state

    def _split(self, params: Params) -> list[Tensor]:
        return [slot.view(params.flats) for slot in self._slots.values()]

    def travelling(self, model: Model) -> list[Tensor]:
        """The tensors of a model that are mixed. Raises ValueError if they are not those of the buffer."""
        tensors = _tensors_of(model)
        if reason := self._layout.mismatch({name: tuple(tensor.shape) for name, tensor in tensors.items()}):
            raise ValueError(f"the model does not fit the buffer: {reason}")
        own = [tensors[name].detach() for name in self._slots]
        for name, tensor, view in zip(self._slots, own, self._views[0], strict=True):
            if (tensor.device, tensor.dtype) != (view.device, view.dtype):
                found, wanted = (f"{t.dtype} on {t.device}" for t in (tensor, view))
                raise ValueError(f"the model does not fit the buffer: key {name!r} is {found}, not {wanted}")
        return own

    def write(self, rank: int, tensors: list[Tensor], last_readers: Sequence[int]) -> None:
        self._await(self._read, last_readers)
        self._await(self._written, [rank])
        if tensors:
            torch._foreach_copy_(self._views[rank], tensors)
        self._record(self._written, rank)

    def mix_into(self, rank: int, tensors: list[Tensor], senders: Sequence[int]) -> None:
        self._await(self._written, senders)
        self._await(self._read, [rank])
        if len(senders) == 1:
            theirs = self._views[senders[0]]
        else:
            theirs = self._split(mix([(self._messages[sender], 1.0) for sender in senders])[0])
        for slot, ours, other in zip(self._slots.values(), tensors, theirs, strict=True):
            if slot.role is Role.COUNTER:
                torch.maximum(ours, other, out=ours)
            else:
                ours.lerp_(other, len(senders) / (len(senders) + 1))
        self._record(self._read, rank)

    def _await(self, events: list[Any], ranks: Sequence[int]) -> None:
        for rank in ranks if events else ():
            events[rank].wait(torch.cuda.current_stream(self.device))

    def _record(self, events: list[Any], rank: int) -> None:
        if events:
            events[rank].record(torch.cuda.current_stream(self.device))
