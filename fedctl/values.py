"""The values that state, meta and extras may hold, and their form as JSON plus tensors.

They are JSON values, tuples, dicts with integer keys, tensors and ``Params``. Nothing is pickled.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedctl.layout import Group, Layout
from fedctl.params import Params
from fedctl.roles import Ends
from fedctl.store import Allocator, Store, allocator_for
from fedctl.tensorfile import FILE_DTYPES, dumps, views_of

_SCALARS = frozenset({type(None), bool, int, float, str})
_DOCUMENT = "json"
MAX_DEPTH = 64


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def freeze(
    value: Any, where: str, arrays: bool = False, take: Callable[[Tensor], Tensor] = _copy, depth: int = 0
) -> Any:
    """A deep copy that later changes cannot reach. Raises TypeError naming the key of anything that cannot be kept.

    ``arrays`` is for messages, which are only read: it takes a NumPy array as a tensor, and any mapping or tuple.
    A ``take`` that does not copy suits a caller that has done with the result at once.
    """
    if type(value) in _SCALARS:
        return value
    if depth == MAX_DEPTH:
        raise TypeError(f"{where[:100]} holds itself, or is nested more than {MAX_DEPTH} deep, which is the limit")
    if isinstance(value, Params):
        return value.snapshot().forget_unrounded()
    if not arrays and (isinstance(value, defaultdict) or hasattr(value, "_fields")):
        raise TypeError(f"{where} is a {type(value).__name__}, which would not come back as one; use a plain dict")
    if isinstance(value, Mapping):
        entries = {
            key if type(key) is str else _key(key, where): item
            if type(item) in _SCALARS
            else freeze(item, f"{where}[{key!r}]", arrays, take, depth + 1)
            for key, item in value.items()
        }
        return Counter(entries) if isinstance(value, Counter) else entries
    if isinstance(value, list | tuple):
        items = [
            item if type(item) in _SCALARS else freeze(item, f"{where}[{i}]", arrays, take, depth + 1)
            for i, item in enumerate(value)
        ]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_meta:
            raise TypeError(f"{where} is a sparse, nested or meta tensor, which cannot be stored")
        if value.dtype not in FILE_DTYPES and not value.is_complex():
            raise TypeError(f"{where} is a tensor of {value.dtype}, which cannot be stored")
        return take(value.detach())
    if arrays and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, np.floating):
        return float(value)
    for plain in (str, int, float):  # enums and other subclasses
        if isinstance(value, plain):
            return json.loads(json.dumps(value))
    hints = {np.ndarray: "; use torch.from_numpy", set: "; use a list", deque: "; use a list"}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot be stored: "
        f"only JSON values, tuples, tensors and Params can{hints.get(type(value), '')}"
    )


def _key(key: object, where: str) -> str | int:
    if isinstance(key, str | int | np.integer):
        return str(key) if isinstance(key, str) else int(key)
    raise TypeError(f"{where} has the key {key!r}, which cannot be stored: keys are strings or integers")


class _Encoder:
    """Flattens a frozen value. Every JSON object in the output is a tag, so users' keys cannot be mistaken for one."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[Layout, int] = {}
        self.stores: dict[Store, int] = {}
        self.numbers: dict[int, int] = {}  # by id: safetensors refuses one tensor under two names

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self.encode(item) for item in value]}
        if isinstance(value, Tensor):
            if id(value) not in self.numbers:
                self.numbers[id(value)] = self.tensor(value)
            return {"tensor" if value.is_cpu else "device_tensor": self.numbers[id(value)]}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Params):
            layout, store, fixed, ends = value.parts()
            number = self.layouts.setdefault(layout, len(self.layouts))
            wide = store.groups != layout.groups
            return {"params": [number, self.store(store), fixed and self.store(fixed), wide, self.encode(ends)]}
        tag = "counter" if isinstance(value, Counter) else "dict"
        return {tag: [[key, self.encode(item)] for key, item in value.items()]}

    def tensor(self, tensor: Tensor) -> int:
        self.tensors[str(len(self.tensors))] = tensor.cpu()
        return len(self.tensors) - 1

    def store(self, store: Store) -> int:
        """The number of the first of the store's flats. A store that versions share is written once."""
        if store not in self.stores:
            self.stores[store] = len(self.tensors)
            for flat in store.flats:
                self.tensor(flat)
        return self.stores[store]


class Decoder:
    """Takes each tensor out of ``tensors`` to copy it, so a document can ask for no more memory than it brought."""

    def __init__(self, tensors: dict[str, Tensor], allocator: Allocator | None = None) -> None:
        self.tensors, self.allocator = tensors, allocator or allocator_for(torch.device("cpu"))
        self.document = json.loads(tensors.pop(_DOCUMENT).numpy().tobytes())
        self.layouts = [Layout.from_json(rows) for rows in self.document["layouts"]]
        self.copies: dict[int, Tensor] = {}
        self.stores: dict[tuple[int, tuple[Group, ...]], Store] = {}

    def entries(self, keys: Iterable[str]) -> dict[str, Any]:
        """Some entries of an encoded dict, without the rest."""
        encoded = dict(self.document["value"]["dict"])
        return {key: self.decode(encoded[key]) for key in keys}

    def whole(self) -> Any:
        return self.decode(self.document["value"])

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"tuple": items}:
                return tuple(self.decode(item) for item in items)
            case {"dict": pairs}:
                return {key if type(key) is str else _key(key, "a dict"): self.decode(item) for key, item in pairs}
            case {"counter": pairs}:
                return Counter(self.decode({"dict": pairs}))
            case {"tensor": number}:
                return self.copy(number, "cpu")
            case {"device_tensor": number}:
                return self.copy(number, getattr(self.allocator, "device", "cpu"))
            case {"params": [number, first, first_fixed, wide, ends]}:
                layout = self.layouts[number]
                store = self.store(first, layout.wide_groups if wide else layout.groups)
                fixed = self.store(first_fixed, layout.fixed_groups) if layout.fixed_groups else None
                return Params.assemble(layout, store, fixed, None if ends is None else self.ends(ends, store))
            case dict():
                raise ValueError(f"unknown tag {list(value)}")
        return value

    def copy(self, number: int, device: torch.device | str) -> Tensor:
        if number not in self.copies:
            self.copies[number] = self.tensors.pop(str(number)).to(device, copy=True)
        return self.copies[number]

    def ends(self, value: Any, store: Store) -> Ends:
        mass, *sides = self.decode(value)
        return Ends(float(mass), *([tensor.to(store.flats[0].device) for tensor in side] for side in sides))

    def store(self, first: int, groups: tuple[Group, ...]) -> Store:
        if (first, groups) not in self.stores:
            sources = [self.tensors.pop(str(first + i)) for i in range(len(groups))]
            if [(t.dtype, t.shape) for t in sources] != [(group.dtype, (group.size,)) for group in groups]:
                raise ValueError("the tensors do not match their layout")
            store = self.stores[first, groups] = Store(groups, self.allocator)
            for flat, source in zip(store.flats, sources, strict=True):
                flat.copy_(source)
        return self.stores[first, groups]


def to_tensors(frozen: Any) -> dict[str, Tensor]:
    """A frozen value as named tensors."""
    encoder = _Encoder()
    value = encoder.encode(frozen)
    document = json.dumps({"value": value, "layouts": [layout.to_json() for layout in encoder.layouts]})
    return {**encoder.tensors, _DOCUMENT: torch.frombuffer(bytearray(document.encode()), dtype=torch.uint8)}


def from_tensors(tensors: Mapping[str, Tensor], allocator: Allocator | None = None) -> Any:
    """Raises ValueError for what ``to_tensors`` cannot have made."""
    try:
        return Decoder(dict(tensors), allocator).whole()
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not an encoded value: {type(error).__name__}: {error}") from None


def encode_value(value: Any, where: str = "value") -> bytes:
    """Any storable value as safetensors bytes."""
    return dumps(to_tensors(freeze(value, where, take=lambda tensor: tensor.resolve_conj().resolve_neg())))


def decode_value(encoded: bytes, allocator: Allocator | None = None) -> Any:
    return from_tensors(views_of(encoded), allocator)
