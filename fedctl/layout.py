"""Where each named tensor of a model lies in its flat buffers, and what role it plays."""

import math
import weakref
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, TypeAdapter
from torch import Tensor, nn


class Role(StrEnum):
    WEIGHT = "weight"  # trained
    BUFFER = "buffer"  # floating-point statistics: averaged, never extrapolated
    COUNTER = "counter"  # integer or bool: takes the largest value
    FROZEN = "frozen"  # never trained, never sent back
    LOCAL = "local"  # trained, but stays at its client


FIXED_ROLES = (Role.FROZEN, Role.LOCAL)
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Entry(NamedTuple):
    """A tensor as a layout is told of it. ``tied_to`` names an earlier entry that is the same tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    tied_to: str | None = None


class Group(NamedTuple):
    """One flat buffer: all the tensors of a role and dtype."""

    role: Role
    dtype: torch.dtype
    size: int


class Slot(NamedTuple):
    """A tensor's place. ``group`` indexes ``fixed_groups`` when ``fixed``, and otherwise ``groups``."""

    group: int
    offset: int
    size: int
    shape: tuple[int, ...]
    role: Role
    fixed: bool

    def view(self, flats: list[Tensor]) -> Tensor:
        # Detached, so that autograd sees a tensor of its own and not a view of a buffer that changes.
        return flats[self.group][self.offset : self.offset + self.size].view(self.shape).detach()


class Layout:
    """An immutable map from names to slots. Build one with ``of``; equal layouts are then one object."""

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Entry, ...], "Layout"]] = weakref.WeakValueDictionary()

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self.entries = entries
        self.slots: dict[str, Slot] = {}
        self.aliases = {entry.name: entry.tied_to for entry in entries if entry.tied_to is not None}
        moving: dict[tuple[Role, torch.dtype], int] = {}
        fixed: dict[tuple[Role, torch.dtype], int] = {}
        for name, shape, dtype, role, tied_to in entries:
            if tied_to is not None:
                self.slots[name] = self.slots[tied_to]
                continue
            sizes = fixed if role in FIXED_ROLES else moving
            offset, size = sizes.setdefault((role, dtype), 0), math.prod(shape)
            self.slots[name] = Slot(list(sizes).index((role, dtype)), offset, size, shape, role, sizes is fixed)
            sizes[role, dtype] += size
        self.groups = tuple(Group(*key, size) for key, size in moving.items())
        self.fixed_groups = tuple(Group(*key, size) for key, size in fixed.items())
        self.has_local_tensors = any(group.role is Role.LOCAL for group in self.fixed_groups)
        self.statistics = tuple(i for i, group in enumerate(self.groups) if group.role is not Role.WEIGHT)
        self.nbytes = sum(group.size * group.dtype.itemsize for group in self.groups)

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Layout":
        key = tuple(entries)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(key))

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        """Without a module to ask, floats are weights and the rest are counters."""
        return cls.of(
            Entry(name, tuple(tensor.shape), tensor.dtype, Role.WEIGHT if _is_continuous(tensor) else Role.COUNTER)
            for name, tensor in tensors.items()
        )

    @classmethod
    def of_module(cls, module: nn.Module, local: Collection[str] = ()) -> "Layout":
        entries = []
        first_names: dict[int, str] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_quantized:
                raise TypeError(f"a state_dict can hold only dense, unquantized tensors, and {name!r} is not one")
            if name in local:
                role = Role.LOCAL
            elif isinstance(tensor, nn.Parameter):
                role = Role.WEIGHT if tensor.requires_grad else Role.FROZEN
            elif tensor.isinf().any() and tensor.isfinite().any():
                role = Role.FROZEN  # an attention mask, which no mean could survive
            else:
                role = Role.BUFFER if _is_continuous(tensor) else Role.COUNTER
            first = first_names.setdefault(id(tensor), name)
            entries.append(Entry(name, tuple(tensor.shape), tensor.dtype, role, None if first == name else first))
        return cls.of(entries)

    @staticmethod
    def own_loading(module: nn.Module) -> str | None:
        """What makes a module's ``load_state_dict`` more than a copy into its tensors, or None if nothing does."""
        for name, layer in module.named_modules():
            code = [getattr(layer, method) for method in _LOADING_METHODS]
            code += [getattr(hook, "hook", hook) for hook in layer._load_state_dict_pre_hooks.values()]
            code += layer._load_state_dict_post_hooks.values()
            # That of PyTorch's own layers only converts the files of old releases.
            if not all(str(getattr(each, "__module__", "")).startswith("torch.nn.") for each in code):
                return f"{name or 'the model'} has code of its own for load_state_dict"
        held = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        computed = (name for name, tensor in module.state_dict(keep_vars=True).items() if id(tensor) not in held)
        return next((f"the model computes {name!r} for its state_dict" for name in computed), None)

    @cached_property
    def wide_groups(self) -> tuple[Group, ...]:
        """The same groups with half precision raised to float32, for sums."""
        return tuple(
            group._replace(dtype=torch.float32) if group.dtype.is_floating_point and group.dtype.itemsize < 4 else group
            for group in self.groups
        )

    @cached_property
    def contents(self) -> list[tuple[list[str], list[int]]]:
        """The names and sizes in each of ``groups``, in order, for splitting a flat in one call."""
        contents: list[tuple[list[str], list[int]]] = [([], []) for _ in self.groups]
        for name, slot in self.slots.items():
            if not slot.fixed and name not in self.aliases:
                contents[slot.group][0].append(name)
                contents[slot.group][1].append(slot.size)
        return contents

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: slot.shape for name, slot in self.slots.items()}

    def views(self, flats: list[Tensor]) -> dict[str, Tensor]:
        """The travelling tensors in ``flats``, tied ones under their first name. Cheaper than a ``view`` of each."""
        shapes = self.shapes
        return {
            name: piece if len(shapes[name]) == 1 else piece.view(shapes[name])
            for flat, (names, sizes) in zip(flats, self.contents, strict=True)
            for name, piece in zip(names, flat.split_with_sizes(sizes), strict=True)
        }

    def mismatch(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Why tensors of these shapes do not fit, or None. Fixed keys and tied duplicates may be absent."""
        if shapes == self.shapes:
            return None
        for name, shape in shapes.items():
            if (slot := self.slots.get(name)) is None:
                return f"unexpected key {name!r}"
            if shape != slot.shape:
                return f"key {name!r} has shape {list(shape)}, but the model's is {list(slot.shape)}"
        given = {self.aliases.get(name, name) for name in shapes}
        for name, slot in self.slots.items():
            if not slot.fixed and self.aliases.get(name, name) not in given:
                return f"missing key {name!r}"
        return None

    def to_json(self) -> list[list[Any]]:
        return [[e.name, list(e.shape), str(e.dtype)[len("torch.") :], str(e.role), e.tied_to] for e in self.entries]

    @classmethod
    def from_json(cls, rows: list[list[Any]]) -> "Layout":
        """Raises ValueError for rows that no model has. They may come from a file or a network peer."""
        entries = [
            Entry(name, shape, _DTYPES[dtype], role, tied_to)
            for name, shape, dtype, role, tied_to in _rows().validate_python(rows)
        ]
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError("a layout names a tensor twice")
        try:
            return cls.of(entries)
        except KeyError as error:
            raise ValueError(f"a tensor is tied to {error}, which is not before it") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout.of, (self.entries,)


@cache
def _rows() -> TypeAdapter[list[tuple[str, tuple[int, ...], str, Role, str | None]]]:
    shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**62, strict=True)], ...], Field(max_length=64)]
    return TypeAdapter(list[tuple[str, shape, Literal[*_DTYPES], Role, str | None]])  # type: ignore[valid-type]


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
