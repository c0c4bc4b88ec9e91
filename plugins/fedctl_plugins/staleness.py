"""How much less a stale update counts (Xie et al. 2019)."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from fedctl import Registry, hookimpl


@dataclass
class Constant:
    """Staleness makes no difference."""

    def __call__(self, staleness: int) -> float:
        return 1.0


@dataclass
class Polynomial:
    """`(staleness + 1) ** -a`.

    Args:
        a: The exponent.
    """

    a: NonNegativeFloat = 0.5

    def __call__(self, staleness: int) -> float:
        return float((staleness + 1) ** -self.a)


@dataclass
class Hinge:
    """1 up to a staleness of `b`, then `1 / (a * (staleness - b) + 1)`.

    Args:
        a: How steeply it falls.
        b: The staleness that costs nothing.
    """

    a: NonNegativeFloat = 10
    b: NonNegativeFloat = 4

    def __call__(self, staleness: int) -> float:
        return 1 / (self.a * max(staleness - self.b, 0) + 1)


@hookimpl
def register(registry: Registry) -> None:
    registry.add("staleness", "constant", Constant)
    registry.add("staleness", "polynomial", Polynomial)
    registry.add("staleness", "hinge", Hinge)
