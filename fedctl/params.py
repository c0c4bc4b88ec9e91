"""A model's tensors, with arithmetic that knows each one's role."""

import cmath
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor

from fedctl.layout import Layout, Role
from fedctl.roles import NO_CHANGE, Ends, add_exactly, blend, is_counter, sum_statistics
from fedctl.store import Store
from fedctl.tensormap import TensorMap

Operand = Mapping[str, Any]
_this_round: ContextVar[object] = ContextVar("this_round", default=None)


def begin_round() -> None:
    _this_round.set(object())


class Params(TensorMap):
    """A mapping of names to tensors that are views into a few flat buffers.

    Weights follow plain arithmetic. Buffers are only ever averaged, integer and bool tensors take the largest value,
    tied tensors count once, and frozen ones are carried along untouched. A result has the dtypes of its left operand.
    """

    __slots__ = ()

    def _aligned(self, other: Operand) -> "Params":
        if isinstance(other, Params) and other._layout is self.layout:
            packed = other if other._loose is None else other.snapshot()
            if packed._layout is self._layout:
                return packed
        return self.like(other, take_fixed=False)

    def _statistics(self) -> list[Tensor]:
        flats = self.flats
        return [flats[i] for i in self._layout.statistics]

    def _target(self, in_place: bool) -> tuple[Self, list[Tensor]]:
        """Where an operation writes. Shared memory is left alone, not copied and then overwritten."""
        out = self if in_place and not self._packed().shared else self.empty_like()
        return out, out._writable()

    def _unrounded(self) -> Self:
        """The float32 values from which these half-precision ones were rounded, if that was in this round.

        A long sum written with ``+`` and ``*`` then rounds once. No round inherits any, since checkpoints lack them.
        """
        store, fixed = self.stores()
        if store.unrounded is None or store.unrounded[1] is not _this_round.get():
            return self
        return self.assemble(self._layout, store.unrounded[0], fixed, self._ends)

    def _rounded(self) -> Self:
        narrow = self.narrowed()
        narrow._packed().unrounded = self._packed(), _this_round.get()
        return narrow

    def _is_half(self) -> bool:
        return self._packed().groups != self._layout.wide_groups

    def forget_unrounded(self) -> Self:
        """Before it is sent, saved or stored: what another process would not get must make no difference."""
        self._packed().unrounded = None
        return self

    def _add(self, other: Operand, alpha: float, in_place: bool) -> Self:
        right = self._aligned(other)._unrounded()
        if self._is_half():
            return self._unrounded().widened()._add(right, alpha, in_place=True)._rounded()
        statistics, ends = sum_statistics(self._statistics(), self._ends, right._statistics(), right._ends, alpha)
        out, targets = self._target(in_place)
        for group, ours, theirs, target in zip(self._layout.groups, self.flats, right.flats, targets, strict=True):
            if group.role is Role.WEIGHT:
                torch.add(ours, theirs, alpha=alpha, out=target)
        for i, flat in zip(self._layout.statistics, statistics, strict=True):
            targets[i].copy_(flat)
        out._ends = ends
        return out

    def _scale(self, factor: float, in_place: bool) -> Self:
        if factor == 0:
            return self.zeros_like()
        if self._is_half():
            return self._unrounded().widened()._scale(factor, in_place=True)._rounded()
        out, targets = self._target(in_place)
        for flat, target in zip(self.flats, targets, strict=True):
            if is_counter(flat):
                target.copy_(flat)
            else:
                torch.mul(flat, factor, out=target)
        out._ends = self._ends and self._ends.scaled(factor)
        return out

    def _exactly(self, other: "Params", sign: int) -> Self:
        out, targets = self._target(in_place=False)
        for ours, theirs, target in zip(self.flats, other.flats, targets, strict=True):
            add_exactly(ours, theirs, sign, target)
        return out

    def add_(self, other: Operand, alpha: float = 1.0) -> Self:
        """``self += alpha * other``, in one pass."""
        self._become(self._add(other, alpha, in_place=True))
        return self

    def mul_(self, factor: float) -> Self:
        self._become(self._scale(float(factor), in_place=True))
        return self

    def __add__(self, other: Operand | int) -> Self:
        if isinstance(other, Mapping):
            return self._add(other, 1.0, in_place=False)
        return self.snapshot() if other == 0 else NotImplemented  # sum() starts from 0

    def __sub__(self, other: Operand) -> Self:
        right = self._aligned(other)
        if right._ends is not None:
            return self._add(right, -1.0, in_place=False)
        delta = self._exactly(right, -1)
        delta._ends = Ends(1.0, [t.clone() for t in self._statistics()], [t.clone() for t in right._statistics()])
        return delta

    def __mul__(self, factor: float) -> Self:
        return self._scale(float(factor), in_place=False)

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def __neg__(self) -> Self:
        return self * -1.0

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__

    def __iadd__(self, other: Operand) -> Self:  # type: ignore[misc]
        return self.add_(other)

    def __imul__(self, factor: float) -> Self:
        return self.mul_(factor)

    def lerp(self, end: Operand, weight: float) -> Self:
        """``(1 - weight) * self + weight * end``."""
        return self._lerp(end, float(weight), in_place=False)

    def lerp_(self, end: Operand, weight: float) -> Self:
        self._become(self._lerp(end, float(weight), in_place=True))
        return self

    def _lerp(self, end: Operand, weight: float, in_place: bool) -> Self:
        right = self._aligned(end)
        if self._ends is not None or right._ends is not None:
            return (self * (1 - weight)).add_(right, weight)
        out, targets = self._target(in_place)
        for group, ours, theirs, target in zip(self._layout.groups, self.flats, right.flats, targets, strict=True):
            if group.role is Role.WEIGHT:
                torch.lerp(ours, theirs.to(ours.dtype), weight, out=target)
            else:
                target.copy_(blend(ours, theirs, weight))
        return out

    def as_model(self) -> Self:
        """Undo the subtraction of counters in, say, ``model - lr * gradient``, which turns out not to be a delta."""
        if self._ends is None or not self._ends.mass or not self.layout.statistics:
            return self
        twin = self.snapshot()
        flats = twin._writable()
        for i, head, tail in zip(self._layout.statistics, self._ends.head, self._ends.tail, strict=True):
            if is_counter(head):
                torch.maximum(head, tail, out=flats[i])
        return twin

    def patched(self, difference: Operand) -> Self:
        """The model that a client's ``DIFF`` reply stands for: a plain sum, for statistics too."""
        return self._exactly(self._aligned(difference), +1)

    def zeros_like(self) -> Self:
        """A start for sums, of models or of deltas."""
        out, targets = self._target(in_place=False)
        for target in targets:
            target.zero_()
        out._ends = NO_CHANGE
        return out

    def widened(self) -> Self:
        """A snapshot with half precision raised to float32, for sums. ``narrowed`` is the way back."""
        return self._cast(wide=True)

    def narrowed(self) -> Self:
        return self._cast(wide=False)

    def _cast(self, wide: bool) -> Self:
        twin, layout = self.snapshot(), self.layout
        store, fixed = twin.stores()
        groups = layout.wide_groups if wide else layout.groups
        return twin if groups == store.groups else self.assemble(layout, store.copy(groups=groups), fixed, twin._ends)

    def weight_flats(self, writable: bool = False) -> list[Tensor]:
        """The flat buffers of the trained weights alone: what optimisers, norms and noise act on."""
        flats = self.writable_flats() if writable else self.flats
        return [flat for flat, group in zip(flats, self._layout.groups, strict=True) if group.role is Role.WEIGHT]

    def real_weights(self, writable: bool = False) -> list[Tensor]:
        """``weight_flats``, with each complex number seen as two real ones."""
        return [flat.view(flat.dtype.to_real()) for flat in self.weight_flats(writable)]

    def norm(self) -> float:
        """The Euclidean norm of the trained weights."""
        pieces = (piece for flat in self.weight_flats() for piece in flat.split(1 << 18))
        return float(sum(piece.abs().double().square().sum() for piece in pieces) ** 0.5)

    def non_finite_key(self) -> str | None:
        """The name of a travelling tensor that holds a NaN or an infinity, if there is one."""
        # A sum finds them dozens of times faster than isfinite, but can overflow, so a hit is confirmed.
        pairs = zip(self.flats, self._layout.wide_groups, strict=True)
        if all(is_counter(flat) or cmath.isfinite(flat.sum(dtype=wide.dtype).item()) for flat, wide in pairs):
            return None
        moving = (name for name, slot in self._layout.slots.items() if not slot.fixed)
        return next((name for name in moving if not self._view(name, writable=False).isfinite().all()), None)

    def parts(self) -> tuple[Layout, Store, Store | None, Ends | None]:
        """The arguments of ``assemble``."""
        return self.layout, *self.stores(), self._ends
