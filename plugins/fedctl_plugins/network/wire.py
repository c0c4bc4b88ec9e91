"""Streams tensors as their raw bytes, straight between their own memory and the connection."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedctl import Allocator, from_tensors, to_tensors
from fedctl_plugins.network.protocol import MAX_TENSORS, Item, check_json_size

CHUNK_BYTES = 1 << 20
_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def chunks_of(tensors: Iterable[Tensor]) -> Iterator[bytes]:
    """The tensors end to end. Every chunk but the last is full."""
    pieces: list[memoryview] = []
    room = CHUNK_BYTES
    for tensor in tensors:
        rest = _bytes_of(tensor.cpu().contiguous())
        while len(rest) >= room:
            yield b"".join([*pieces, rest[:room]])
            pieces, rest, room = [], rest[room:], CHUNK_BYTES
        pieces.append(rest)
        room -= len(rest)
    if room < CHUNK_BYTES:
        yield b"".join(pieces)


def fill(tensors: Sequence[Tensor], chunks: Iterator[bytes]) -> None:
    """Raises EOFError if the chunks end early, and ValueError if they are not as ``chunks_of`` cuts them."""
    due, chunk = sum(tensor.nbytes for tensor in tensors), memoryview(b"")
    for rest in map(_bytes_of, tensors):
        while rest:
            if not chunk:
                if (received := next(chunks, None)) is None:
                    raise EOFError(f"{due} bytes short")
                if len(received) != min(due, CHUNK_BYTES):
                    raise ValueError(f"a chunk has {len(received)} bytes, where {min(due, CHUNK_BYTES)} were due")
                chunk, due = memoryview(received), due - len(received)
            size = min(len(rest), len(chunk))
            rest[:size] = chunk[:size]
            rest, chunk = rest[size:], chunk[size:]


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_bytes_of(tensor.cpu().contiguous()))
    return digest.hexdigest()


def flattened(value: Any) -> dict[str, Tensor]:
    """A stored value as tensors. Raises ValueError if it is past a limit, as ``restored`` would at the other end."""
    tensors = to_tensors(value)
    _check_size(tensors)
    return tensors


def restored(tensors: Mapping[str, Tensor], allocator: Allocator) -> Any:
    _check_size(tensors)
    return from_tensors(tensors, allocator)


def _check_size(tensors: Mapping[str, Tensor]) -> None:
    if "json" not in tensors:
        raise ValueError("it holds no values")
    check_json_size("its meta, metrics and extras, tensors aside, take", tensors["json"].nbytes)
    if len(tensors) > MAX_TENSORS:
        raise ValueError(f"it holds {len(tensors):,} tensors beside the model, and the limit is {MAX_TENSORS:,}")


def listed(tensors: Mapping[str, Tensor], fixed: Sequence[Tensor]) -> tuple[dict[str, Item], list[Tensor]]:
    """A header's items, and the tensors that must follow it: all but the frozen ones, which the other end has."""
    items, following = {}, []
    for name, tensor in tensors.items():
        same = (i for i, flat in enumerate(fixed) if flat.device == tensor.device and flat.is_set_to(tensor))
        items[name] = Item(dtype=str(tensor.dtype), shape=list(tensor.shape), fixed=next(same, None))
        if items[name].fixed is None:
            following.append(tensor)
    return items, following


def size_listed(items: Mapping[str, Item], fixed: Sequence[Tensor]) -> int:
    """The bytes that follow a header. Raises ValueError for items that ``listed`` cannot have made."""
    if unknown := {item.dtype for item in items.values()} - _DTYPES.keys():
        raise ValueError(f"{unknown.pop()[:40]!r} is not a dtype")
    references = [item.fixed for item in items.values() if item.fixed is not None]
    if len(references) != len(set(references) & set(range(len(fixed)))):
        raise ValueError("it names frozen tensors that the model does not have")
    return sum(math.prod(i.shape) * _DTYPES[i.dtype].itemsize for i in items.values() if i.fixed is None)


def room_for(items: Mapping[str, Item], fixed: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """The way back from ``listed``: every tensor by name, and those that are yet to be filled."""
    empty = {name: torch.empty(i.shape, dtype=_DTYPES[i.dtype]) for name, i in items.items() if i.fixed is None}
    return {name: empty[name] if i.fixed is None else fixed[i.fixed] for name, i in items.items()}, [*empty.values()]
