"""Messages to and from a worker on a device. Tensors cross in one buffer there, the window, which both sides map.

Each side copies what it receives into memory of its own, so nothing is lost with a worker. The worker owns the window:
CUDA memory that a process has shared is not freed if the process that it was shared with is killed.
"""

import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from fedctl.layout import Group
from fedctl.local.arena import Arena, SharedBlock
from fedctl.local.channel import Channel, HostChannel, WorkerChannel, receiving
from fedctl.store import ALIGNMENT, Store, allocator_for


class Station(NamedTuple):
    """The device of a worker, and that of its host. Without ``ipc`` the window lies in the host's shared memory."""

    device: torch.device
    host_device: torch.device
    ipc: bool


class DeviceLostError(Exception):
    """A worker's report that a kernel failed, after which its process cannot use the device again."""


class _Windowed(Channel):
    """Requests and replies alternate, so they take turns with one window."""

    def _open(self, device: torch.device) -> None:
        self.device = device
        self.shared: dict[int, Store] = {}  # the request's stores, by the host's version numbers
        self._window = torch.empty(0, dtype=torch.uint8)
        self._handle: tuple[Any, ...] | None = None  # of a window that the host has yet to map
        self._tensors: list[Tensor] = []  # those of the message at hand, in the window's order

    def encode(self, message: Any) -> bytes:
        body = super().encode(message)
        self._copy(outwards=True)
        handle, self._handle = self._handle, None
        return pickle.dumps((handle, body))

    def decode(self, content: bytes) -> Any:
        handle, body = pickle.loads(content)
        if handle is not None:
            self._map(handle)
        message = super().decode(body)
        self._copy(outwards=False)
        return message

    def _copy(self, outwards: bool) -> None:
        tensors, self._tensors = [tensor.view(-1).view(torch.uint8) for tensor in self._tensors if tensor.numel()], []
        if not tensors:
            return
        sizes = [size for tensor in tensors for size in (tensor.nbytes, -tensor.nbytes % ALIGNMENT)]
        if (needed := sum(sizes)) > len(self._window):
            self._grow(needed + needed // 4)
        places = list(self._window[:needed].split_with_sizes(sizes)[::2])
        torch._foreach_copy_(*((places, tensors) if outwards else (tensors, places)))
        for device in {self.device, self._window.device}:
            if device.type == "cuda":  # the other process may touch the window as soon as it hears from this one
                torch.cuda.current_stream(device).synchronize()

    def _map(self, handle: tuple[Any, ...]) -> None:
        is_cuda, arguments = handle
        self._window = rebuild_cuda_tensor(*arguments) if is_cuda else SharedBlock(self.arena, arguments, None).tensor()

    def _grow(self, nbytes: int) -> None:
        raise NotImplementedError

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        self._tensors.append(tensor.detach().contiguous())
        return _tensor, (tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    def _reduce_new_store(self, store: Store, version: int | None) -> Any:
        self._tensors += store.flats
        return _new_store, (store.groups, version)

    def known_store(self, version: int) -> Store:
        return self.shared[version]


class HostWindow(_Windowed, HostChannel):
    def __init__(self, connection: Connection, arena: Arena, station: Station) -> None:
        super().__init__(connection, arena)
        self._open(station.host_device)
        self._at_worker: set[int] = set()

    def encode(self, message: Any) -> bytes:
        content = super().encode(message)
        self._at_worker = set(self.shared)
        return content

    def decode(self, content: bytes) -> Any:
        message = super().decode(content)
        self.shared = {}
        return message

    def _reduce_store(self, store: Store) -> Any:
        self.shared[store.version] = store
        if store.version in self._at_worker:  # frozen tensors, above all, cross only once
            return _known_store, (store.version,)
        return self._reduce_new_store(store, store.version)

    def _grow(self, nbytes: int) -> None:
        self.connection.send(nbytes)
        try:
            self._map(self.connection.recv())
        except EOFError:
            raise BrokenPipeError from None

    def close(self) -> None:
        self._open(self.device)
        super().close()


class WorkerWindow(_Windowed, WorkerChannel):
    def __init__(self, connection: Connection, arena: Arena, station: Station) -> None:
        super().__init__(connection, arena)
        self._open(station.device)
        # Only torch's own allocator can share its memory.
        self._uses_ipc = (
            station.ipc and station.device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        )
        self._previous: dict[int, Store] = {}
        if station.device.type == "cuda":
            torch.cuda.set_device(station.device)

    def decode(self, content: bytes) -> Any:
        while isinstance(nbytes := pickle.loads(content), int):
            self._grow(nbytes)
            self.connection.send(self._handle)
            self._handle, content = None, self.connection.recv_bytes()
        self._previous, self.shared = self.shared, {}
        message = super().decode(content)
        self._previous = {}
        return message

    def known_store(self, version: int) -> Store:
        return self.shared.setdefault(version, self._previous[version])

    def _reduce_store(self, store: Store) -> Any:
        if self.shared.get(version := -1 - store.version) is store:
            return _known_store, (version,)
        return self._reduce_new_store(store, None)

    def _grow(self, nbytes: int) -> None:
        if self._uses_ipc:
            self._window = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            self._handle = True, reduce_tensor(self._window)[1]
        else:
            block = self.arena.allocate(nbytes)
            assert isinstance(block, SharedBlock)
            self._window, self._handle = block.tensor(), (False, block.address)
            self.arena.trim()

    def close(self) -> None:
        self._open(self.device)
        if self._uses_ipc:
            torch.cuda.ipc_collect()  # removes torch's file of reference counts
        super().close()


def _tensor(shape: tuple[int, ...], dtype: torch.dtype, is_cpu: bool) -> Tensor:
    channel: _Windowed = receiving.channel
    channel._tensors.append(torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else channel.device))
    return channel._tensors[-1]


def _new_store(groups: tuple[Group, ...], version: int | None) -> Store:
    channel: _Windowed = receiving.channel
    store = Store(groups, allocator_for(channel.device))
    channel._tensors += store.flats
    if version is not None:
        store.borrowed, store.version = True, -1 - version  # never written, so a later message can refer to it
        channel.shared[version] = store
    return store


def _known_store(version: int) -> Store:
    channel: _Windowed = receiving.channel
    return channel.known_store(version)
