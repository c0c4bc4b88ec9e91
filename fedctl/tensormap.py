"""Named tensors packed into flat buffers, copied only when somebody could write to them."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Self

import torch
from torch import Tensor

from fedctl.layout import Layout, Role
from fedctl.roles import Ends
from fedctl.store import Allocator, Store, allocator_for


class TensorMap(MutableMapping[str, Tensor]):
    """The mapping half of ``Params``.

    Travelling tensors lie in one store and frozen or local ones in another, which versions of a model share.
    Assignments wait in ``_loose`` (None there means unchanged), so they behave as a dict's do until the next packing.
    """

    __slots__ = ("_ends", "_fixed", "_layout", "_loose", "_store")
    _layout: Layout
    _ends: Ends | None
    _loose: dict[str, Tensor | None] | None

    def __init__(self, tensors: Mapping[str, Any] | None = None) -> None:
        self._store: Store | None = None
        self._fixed: Store | None = None
        self._become(tensors.snapshot() if isinstance(tensors, TensorMap) else self.wrap(tensors or {}).snapshot())

    @classmethod
    def assemble(
        cls, layout: Layout, store: Store | None, fixed: Store | None = None, ends: Ends | None = None
    ) -> Self:
        self = cls.__new__(cls)
        self._layout, self._store, self._fixed, self._ends, self._loose = layout, store, fixed, ends, None
        if store is not None:
            store.owners.add(id(self))
        if fixed is not None:
            fixed.owners.add(id(self))
        return self

    @classmethod
    def wrap(cls, tensors: Mapping[str, Any], like: "TensorMap | None" = None) -> Self:
        """The tensors, not copied yet. They take the roles of ``like`` if they turn out to fit it."""
        if not isinstance(tensors, Mapping):
            raise TypeError(f"params must map names to tensors, but got a {type(tensors).__name__}")
        self = cls.assemble(like._layout, like._store, like._fixed) if like is not None else cls.assemble(_EMPTY, None)
        self._loose = {name: _as_tensor(name, value) for name, value in tensors.items()}
        return self

    @classmethod
    def pack(cls, layout: Layout, tensors: Mapping[str, Tensor], allocator: Allocator) -> Self:
        """A copy of a whole set of tensors, in a given layout and memory."""
        fixed = Store(layout.fixed_groups, allocator) if layout.fixed_groups else None
        packed = cls.assemble(layout, Store(layout.groups, allocator), fixed)
        packed._fill(tensors)
        return packed

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._store is not None:
            self._store.owners.discard(id(self))
        if self._fixed is not None:
            self._fixed.owners.discard(id(self))

    def _hold(self, store: Store | None, fixed: Store | None) -> None:
        self._release()
        self._store, self._fixed = store, fixed
        for held in filter(None, (store, fixed)):
            held.owners.add(id(self))

    def _become(self, other: "TensorMap") -> None:
        self._layout, self._ends, self._loose = other._layout, other._ends, None
        self._hold(other._store, other._fixed)

    def _packed(self) -> Store:
        if self._loose is not None:
            self._become(self.snapshot())
        assert self._store is not None
        return self._store

    def _writable(self, fixed: bool = False) -> list[Tensor]:
        store = self._fixed if fixed else self._store
        assert store is not None
        if store.shared:
            store = store.copy()
            self._hold(*((self._store, store) if fixed else (store, self._fixed)))
        return store.lend()

    def _view(self, name: str, writable: bool) -> Tensor:
        if self._loose is not None and (assigned := self._loose[name]) is not None:
            return assigned
        slot = self._layout.slots[name]
        store = self._fixed if slot.fixed else self._store
        assert store is not None
        if slot.fixed and self._ends is not None:
            return store.flats[slot.group].new_zeros(slot.shape)
        return slot.view(self._writable(slot.fixed) if writable else store.flats)

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        if names := [name for name in tensors if self._layout.aliases.get(name) not in tensors]:
            places = self._layout.views(self.flats)
            targets = [places[name] if name in places else self._view(name, writable=False) for name in names]
            with torch.no_grad():
                torch._foreach_copy_(targets, [tensors[name] for name in names])

    def _names(self) -> Mapping[str, object]:
        return self._layout.slots if self._loose is None else self._loose

    def __getitem__(self, name: str) -> Tensor:
        return self._view(name, writable=True)

    def __setitem__(self, name: str, value: Any) -> None:
        if self._loose is None:
            self._loose = dict.fromkeys(self._layout.slots)
        self._loose[name] = _as_tensor(name, value)

    def __delitem__(self, name: str) -> None:
        if self._loose is None:
            self._loose = dict.fromkeys(self._layout.slots)
        del self._loose[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        ours, theirs = self.read(), (other if isinstance(other, TensorMap) else self.wrap(other)).read()
        return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} tensors: {', '.join(list(self)[:4])}{', ...' * (len(self) > 4)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.layout, {name: t.clone() for name, t in self.read().items()})

    def __deepcopy__(self, memo: object) -> Self:
        return self.snapshot()

    @property
    def layout(self) -> Layout:
        self._packed()
        return self._layout

    @property
    def flats(self) -> list[Tensor]:
        """The flat buffer of each of ``layout.groups``, for reading only."""
        return self._packed().flats

    def writable_flats(self) -> list[Tensor]:
        self._packed()
        return [flat.detach() for flat in self._writable()]

    @property
    def fixed_flats(self) -> list[Tensor]:
        """The flat buffer of each of ``layout.fixed_groups``, for reading only."""
        self._packed()
        return self._fixed.flats if self._fixed else []

    @property
    def version(self) -> int:
        """Equal, within a process, for two snapshots that share their travelling tensors."""
        return self._packed().version

    @property
    def fixed_version(self) -> int | None:
        self._packed()
        return self._fixed.version if self._fixed else None

    @property
    def nbytes(self) -> int:
        """The size of the tensors that travel."""
        return self.layout.nbytes

    def read(self) -> dict[str, Tensor]:
        """Every tensor, without a copy. Other versions of the model may share them, so never write to one.

        In a trainer they last only for the task. To keep a model longer, keep the ``Params``.
        """
        loose = dict.fromkeys(self) if self._loose is None else self._loose
        return {name: self._view(name, writable=False) if tensor is None else tensor for name, tensor in loose.items()}

    def snapshot(self) -> Self:
        """The present values, safe from later writes to either side. It costs a copy only while a view is alive."""
        if self._loose is None:
            return self.assemble(self._layout, _settled(self._store), _settled(self._fixed), self._ends)
        if self._store is not None and self._layout.mismatch(self._shapes()) is None:
            twin = self.like(self)
            assigned = {self._layout.slots[name].role for name, tensor in self._loose.items() if tensor is not None}
            if self._ends and self._ends.mass and assigned.isdisjoint((Role.BUFFER, Role.COUNTER)):
                twin._ends = self._ends  # a delta with other weights is still a delta
            return twin
        tensors = self.read()
        device = next(iter(tensors.values())).device if tensors else torch.device("cpu")
        return self.pack(Layout.of_tensors(tensors), tensors, allocator_for(device))

    copy = clone = __copy__ = snapshot

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._layout.shapes
        if self._loose is None:
            return shapes
        return {name: shapes[name] if tensor is None else tensor.shape for name, tensor in self._loose.items()}

    def fits(self, other: "TensorMap") -> bool:
        """Whether ``like`` would take the other's tensors."""
        return (other._loose is None and other._layout is self.layout) or not self.layout.mismatch(other._shapes())

    def empty_like(self) -> Self:
        """Uninitialised travelling tensors, from the same pool of memory, beside the same fixed ones."""
        store = self._packed()
        return self.assemble(self._layout, Store(store.groups, store.allocator), _settled(self._fixed))

    def like(self, tensors: Mapping[str, Any], take_fixed: bool = True) -> Self:
        """The given values, as a model in this layout. Raises ValueError naming a key that does not fit.

        Frozen and local tensors keep their values here when absent, or when ``take_fixed`` is false.
        """
        other = tensors if isinstance(tensors, TensorMap) else self.wrap(tensors)
        store = self._packed() if other is not self else self._store
        assert store is not None
        layout, fixed = self._layout, _settled(self._fixed)
        if other._loose is None and other._layout is layout and (theirs := other._packed()).groups == layout.groups:
            return self.assemble(layout, _settled(theirs), _settled(other._fixed) if take_fixed else fixed)
        if reason := layout.mismatch(other._shapes()):
            raise ValueError(reason)
        given = other.read()
        for name, first in layout.aliases.items():  # assigning to either name of a tied pair counts
            if other._loose and other._loose.get(name) is not None and other._loose.get(first) is None:
                given.pop(first, None)
        moving = {name: tensor for name, tensor in given.items() if not layout.slots[name].fixed}
        if fixed is not None and take_fixed and other._ends is None:
            for name in given.keys() - moving.keys():
                ours = layout.slots[name].view(fixed.flats)
                if not (given[name].is_set_to(ours) or torch.equal(given[name].to(ours), ours)):
                    moving[name] = given[name]
            if any(layout.slots[name].fixed for name in moving):
                fixed = fixed.copy()
        result = self.assemble(layout, Store(store.groups if other is self else layout.groups, store.allocator), fixed)
        result._fill(moving)
        return result

    def placed(self, allocator: Allocator) -> Self:
        """A snapshot whose memory comes from an executor's allocator."""
        twin = self.snapshot()
        twin._hold(*(s if s is None or s.allocator is allocator else s.copy(allocator) for s in twin.stores()))
        return twin

    def to(self, device: torch.device | str) -> Self:
        """A snapshot on a device."""
        return self.placed(allocator_for(torch.empty(0, device=device).device))

    def stores(self) -> tuple[Store, Store | None]:
        """The travelling and the fixed memory, for code that moves models between processes."""
        return self._packed(), self._fixed


_EMPTY = Layout.of(())


def _settled(store: Store | None) -> Store | None:
    return store.copy() if store is not None and store.has_writers() else store


def _as_tensor(name: object, value: Any) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(f"params are named by strings, but got {name!r}")
    try:
        return value if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"params[{name!r}] is a {type(value).__name__}, not a tensor") from None


def _restore(cls: type[TensorMap], layout: Layout, tensors: dict[str, Tensor]) -> TensorMap:
    return cls.pack(layout, tensors, allocator_for(torch.device("cpu")))
