"""The arithmetic of buffers and counters, which must never be extrapolated.

A delta remembers the statistics of the two models that it lies between. Adding it to a third model then moves that
model's buffers towards values that a client really had, however the delta was scaled or summed on the way.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def is_counter(flat: Tensor) -> bool:
    return not (flat.is_floating_point() or flat.is_complex())


def blend(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    """A point between two statistics: the larger of two counters, or a mean of two buffers."""
    if fraction <= 0:
        return start
    if is_counter(start):
        return torch.maximum(start, end)
    return torch.lerp(start, end.to(start.dtype), min(fraction, 1.0))


def add_exactly(left: Tensor, right: Tensor, sign: int, out: Tensor) -> None:
    """``left + sign * right`` with no rule applied. The difference of two bools is whether they differ."""
    if left.dtype is torch.bool:
        torch.logical_xor(left, right, out=out)
    elif sign > 0:
        torch.add(left, right, out=out)
    else:
        torch.sub(left, right, out=out)


class Ends(NamedTuple):
    """A delta's statistics lead from ``tail`` to ``head``; ``mass`` is how much of that way it goes."""

    mass: float
    head: list[Tensor]
    tail: list[Tensor]

    def scaled(self, factor: float) -> "Ends":
        if factor < 0:
            return Ends(-factor * self.mass, self.tail, self.head)
        return Ends(factor * self.mass, self.head, self.tail)

    def merged(self, other: "Ends") -> "Ends":
        if not self.mass or not other.mass:
            return self if self.mass else other
        mass = self.mass + other.mass
        return Ends(
            mass,
            [blend(ours, theirs, other.mass / mass) for ours, theirs in zip(self.head, other.head, strict=True)],
            [blend(ours, theirs, other.mass / mass) for ours, theirs in zip(self.tail, other.tail, strict=True)],
        )

    def applied_to(self, statistics: list[Tensor]) -> list[Tensor]:
        if not self.mass:
            return statistics
        return [blend(start, end, self.mass) for start, end in zip(statistics, self.head, strict=True)]


NO_CHANGE = Ends(0.0, [], [])


def sum_statistics(
    left: list[Tensor], left_ends: Ends | None, right: list[Tensor], right_ends: Ends | None, alpha: float
) -> tuple[list[Tensor], Ends | None]:
    """The statistics of ``left + alpha * right``, and its ends if it is a delta. A model has no ends."""
    if right_ends is not None:
        right_ends = right_ends.scaled(alpha)
        if left_ends is None:
            return right_ends.applied_to(left), None
    right = [flat if is_counter(flat) else flat.to(ours.dtype) * alpha for ours, flat in zip(left, right, strict=True)]
    if left_ends is not None and right_ends is None:
        return left_ends.applied_to(right), None
    sums = [torch.maximum(a, b) if is_counter(a) else a + b for a, b in zip(left, right, strict=True)]
    return sums, left_ends.merged(right_ends) if left_ends is not None and right_ends is not None else None
