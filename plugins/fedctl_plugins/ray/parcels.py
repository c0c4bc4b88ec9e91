"""Messages between the host and its own actors. A model's memory travels beside the message, as one array."""

import ctypes
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedctl import Allocator, Params, Store

Bytes = NDArray[np.uint8]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, name_of: Callable[[Store], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.dispatch_table = {
            Params: lambda params: (_params, params.parts()),
            Store: lambda store: (_store, (name_of(store), store.groups)),
            Tensor: lambda tensor: tensor.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL),  # the host may have no GPU
        }


class _Unpickler(pickle.Unpickler):
    def __init__(self, message: bytes, store_of: Callable[[Any, Any], Store]) -> None:
        super().__init__(io.BytesIO(message))
        self._store_of = store_of

    def find_class(self, module: str, name: str) -> Any:
        return self._store_of if (module, name) == (__name__, _store.__name__) else super().find_class(module, name)


def _params(*parts: Any) -> Params:
    return Params.assemble(*parts)


def _store(name: Any, groups: Any) -> Store:
    raise TypeError("a parcel is read with unpack")


def pack(value: Any, name_of: Callable[[Store], Any]) -> bytes:
    """``name_of`` is called once for each store in the value, and what it returns stands in the store's place."""
    file = io.BytesIO()
    _Pickler(file, name_of).dump(value)
    return file.getvalue()


def unpack(message: bytes, store_of: Callable[[Any, Any], Store]) -> Any:
    """``store_of`` is given each store's name and groups."""
    return _Unpickler(message, store_of).load()


def bytes_of(store: Store) -> Bytes:
    """The store's memory, without a copy if it is on the CPU."""
    if not store.flats:
        return np.zeros(0, np.uint8)
    last = store.flats[-1]
    whole = torch.empty(0, dtype=torch.uint8, device=last.device).set_(last.untyped_storage())
    return whole[: int(last.storage_offset()) * last.itemsize + last.nbytes].cpu().numpy()


class _ObjectBlock:
    def __init__(self, array: Bytes) -> None:
        self._array = array

    def tensor(self) -> Tensor:
        if not self._array.size:
            return torch.empty(0, dtype=torch.uint8)
        # By address, as torch has no read-only tensors. A borrowed store is copied before anyone writes to it.
        buffer = (ctypes.c_char * self._array.size).from_address(self._array.ctypes.data)
        buffer.array = self._array  # type: ignore[attr-defined]
        return torch.frombuffer(buffer, dtype=torch.uint8)


def store_over(array: Bytes, groups: Any, allocator: Allocator) -> Store:
    """A store that reads Ray's memory in place."""
    return Store(groups, allocator, _ObjectBlock(array), borrowed=True)
