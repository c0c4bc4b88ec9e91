"""Messages between the host and one of its own workers. Tensors go as addresses in the arena, never as bytes.

The host lends its memory for the length of a request. A worker gives its results' memory away, and is repaid in
whichever blocks are free, so that a job needs no more of them than are ever in use at once.
"""

import io
import pickle
import threading
import weakref
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

from torch import Tensor

from fedctl.layout import Entry, Group, Layout, Role
from fedctl.local.arena import Address, Arena, SharedBlock
from fedctl.params import Params
from fedctl.store import Store

_MAX_LAYOUTS = 256
receiving = threading.local()


class Channel:
    def __init__(self, connection: Connection, arena: Arena) -> None:
        self.connection, self.arena = connection, arena
        self._layouts_sent: dict[Layout, int] = {}
        self._layouts_received: dict[int, Layout] = {}

    def encode(self, message: Any) -> bytes:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {
            Params: _reduce_params,
            Tensor: self._reduce_tensor,
            Store: self._reduce_store,
            Layout: self._reduce_layout,
        }
        pickler.dump(message)
        return file.getvalue()

    def send(self, message: Any) -> None:
        self.connection.send_bytes(self.encode(message))

    def receive(self) -> Any:
        """Raises EOFError or OSError when the other side has gone."""
        return self.decode(self.connection.recv_bytes())

    def close(self) -> None:
        self.connection.close()

    def decode(self, content: bytes) -> Any:
        receiving.channel = self
        try:
            return pickle.loads(content)
        finally:
            receiving.channel = None

    def _reduce_layout(self, layout: Layout) -> Any:
        if layout in self._layouts_sent:
            return _layout, (self._layouts_sent[layout], None)
        if len(self._layouts_sent) == _MAX_LAYOUTS:
            self._layouts_sent.clear()
        return _layout, (self._layouts_sent.setdefault(layout, len(self._layouts_sent)), layout.entries)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        store = Store((Group(Role.WEIGHT, tensor.dtype, tensor.numel()),), self.arena)
        store.flats[0].view(tensor.shape).copy_(tensor)
        return _tensor, (store, tuple(tensor.shape))

    def _reduce_store(self, store: Store) -> Any:
        if not self.can_send(store):
            store = store.copy(self.arena)
        assert isinstance(store.block, SharedBlock)
        self.part_with(store, store.block)
        return _store, (store.block.address, store.groups, store.version)

    def can_send(self, store: Store) -> bool:
        return isinstance(store.block, SharedBlock) and store.block.arena is self.arena

    def part_with(self, store: Store, block: SharedBlock) -> None:
        raise NotImplementedError

    def attach(self, address: Address, groups: tuple[Group, ...], version: int) -> Store:
        raise NotImplementedError


class HostChannel(Channel):
    def __init__(self, connection: Connection, arena: Arena) -> None:
        super().__init__(connection, arena)
        self.lent: dict[Address, Store] = {}  # kept alive until the worker has answered
        self.given: Counter[int] = Counter()  # the blocks that came with the last reply, by size

    def part_with(self, store: Store, block: SharedBlock) -> None:
        self.lent[block.address] = store

    def attach(self, address: Address, groups: tuple[Group, ...], version: int) -> Store:
        if address in self.lent:
            return self.lent[address]
        self.given[address[3]] += 1
        return Store(groups, self.arena, self.arena.adopt(address))


class WorkerChannel(Channel):
    def __init__(self, connection: Connection, arena: Arena) -> None:
        super().__init__(connection, arena)
        self._borrowed: list[weakref.ref[Store]] = []

    def can_send(self, store: Store) -> bool:
        return store.borrowed or (super().can_send(store) and len(store.owners) <= 1)

    def part_with(self, store: Store, block: SharedBlock) -> None:
        block.release = None

    def attach(self, address: Address, groups: tuple[Group, ...], version: int) -> Store:
        store = Store(groups, self.arena, SharedBlock(self.arena, address, None), borrowed=True)
        store.version = -1 - version  # the host's number, apart from this process's own
        self._borrowed.append(weakref.ref(store))
        return store

    def end_loans(self) -> None:
        """Copy whatever a trainer has kept of the host's memory."""
        for reference in self._borrowed:
            if store := reference():
                store.keep()
        self._borrowed.clear()


def _reduce_params(params: Params) -> Any:
    return _params, params.parts()


def _params(*parts: Any) -> Params:
    return Params.assemble(*parts)


def _tensor(store: Store, shape: tuple[int, ...]) -> Tensor:
    return store.flats[0].view(shape).clone()


def _store(address: Address, groups: tuple[Group, ...], version: int) -> Store:
    channel: Channel = receiving.channel
    return channel.attach(address, groups, version)


def _layout(number: int, entries: tuple[Entry, ...] | None) -> Layout:
    channel: Channel = receiving.channel
    if entries is not None:
        channel._layouts_received[number] = Layout.of(entries)
    return channel._layouts_received[number]
