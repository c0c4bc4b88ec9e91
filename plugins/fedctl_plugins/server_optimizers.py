"""Server optimisers, which treat a round's change as a gradient step (Hsu et al. 2019; Reddi et al. 2021)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedctl import Params, Registry, hookimpl

Decay = Annotated[float, Field(ge=0, lt=1)]


def server_step(params: Params, delta: Params, state: dict[str, Any], optimizer: Any = None) -> Params:
    """The model after ``delta``. ``state`` keeps it in float32, since half precision would round small steps away."""
    wide = _with_kept_digits(params, state.get("model"))
    wide = optimizer.step(wide, delta, state.setdefault("optimizer", {})) if optimizer else wide + delta
    state["model"] = wide
    return wide.narrowed()


def _with_kept_digits(params: Params, kept: Params | None) -> Params:
    """``params`` in float32, with the digits that the last step rounded off, wherever the caller changed nothing."""
    wide = params.widened()
    if kept is None or kept.layout != params.layout:
        return wide
    for group, (given, exact) in enumerate(zip(params.flats, kept.flats, strict=True)):
        if given.dtype != exact.dtype:
            target = wide.writable_flats()[group]
            torch.where(exact.to(given.dtype) == given, exact, target, out=target)
    return wide


class ServerOptimizer(ABC):
    """Acts on trained weights alone. Buffers and counters move as in ``params + delta``, whatever the rate."""

    def step(self, params: Params, delta: Params, state: dict[str, Any]) -> Params:
        """The next model. ``state`` starts empty, and the workflow keeps it in its own ``state``."""
        change, moments = delta.widened(), []
        for name, value in self.initial_moments().items():
            if name not in state:
                state[name] = change.zeros_like()
                for flat in state[name].real_weights(writable=True):
                    flat.fill_(value)
            moments.append(state[name].real_weights(writable=True))
        for tensors in zip(change.real_weights(writable=True), *moments, strict=True):
            self.update(*tensors)
        return params + change

    @abstractmethod
    def initial_moments(self) -> dict[str, float]:
        """The name and starting value of each moment."""

    @abstractmethod
    def update(self, change: Tensor, *moments: Tensor) -> None:
        """In place: move the moments on, and turn the clients' change into the server's."""


@dataclass
class Momentum(ServerOptimizer):
    """FedAvgM: `u = momentum * u + delta`, then `w += lr * u`.

    Args:
        lr: The server's learning rate.
        momentum: How much of the last step carries over. With 0, `lr` alone scales the change.
    """

    lr: PositiveFloat = 1.0
    momentum: Decay = 0.9

    def initial_moments(self) -> dict[str, float]:
        return {"velocity": 0.0}

    def update(self, change: Tensor, *moments: Tensor) -> None:
        [velocity] = moments
        torch.add(change, velocity, alpha=self.momentum, out=velocity)
        torch.mul(velocity, self.lr, out=change)


class Adaptive(ServerOptimizer):
    """`m = beta_1 * m + (1 - beta_1) * delta`, an update of `v`, then `w += lr * m / (sqrt(v) + tau)`."""

    lr: float
    beta_1: float
    tau: float
    initial_v: float | None

    def initial_moments(self) -> dict[str, float]:
        return {"m": 0.0, "v": self.tau**2 if self.initial_v is None else self.initial_v}

    def update(self, change: Tensor, *moments: Tensor) -> None:
        m, v = moments
        m.lerp_(change, 1 - self.beta_1)
        self.update_v(v, change.square_())
        torch.div(m, torch.sqrt(v, out=change).add_(self.tau), out=change).mul_(self.lr)

    @abstractmethod
    def update_v(self, v: Tensor, square: Tensor) -> None: ...


@dataclass
class Adagrad(Adaptive):
    """FedAdagrad: `v += delta**2`, and `w += lr * m / (sqrt(v) + tau)`.

    Args:
        lr: The server's learning rate.
        beta_1: The decay of `m`, the running mean of the change.
        tau: Smaller is more adaptive.
        initial_v: Where `v` starts; by default at `tau**2`, as in the paper.
    """

    lr: PositiveFloat = 0.1
    beta_1: Decay = 0.0
    tau: PositiveFloat = 1e-3
    initial_v: NonNegativeFloat | None = None

    def update_v(self, v: Tensor, square: Tensor) -> None:
        v.add_(square)


@dataclass
class Adam(Adaptive):
    """FedAdam, which has no bias correction: `v = beta_2 * v + (1 - beta_2) * delta**2`.

    Args:
        lr: The server's learning rate.
        beta_1: The decay of `m`, the running mean of the change.
        beta_2: The decay of `v`, the running mean of its square.
        tau: Smaller is more adaptive.
        initial_v: Where `v` starts; by default at `tau**2`, as in the paper.
    """

    lr: PositiveFloat = 0.1
    beta_1: Decay = 0.9
    beta_2: Decay = 0.99
    tau: PositiveFloat = 1e-3
    initial_v: NonNegativeFloat | None = None

    def update_v(self, v: Tensor, square: Tensor) -> None:
        v.lerp_(square, 1 - self.beta_2)


@dataclass
class Yogi(Adaptive):
    """FedYogi: `v -= (1 - beta_2) * delta**2 * sign(v - delta**2)`.

    Args:
        lr: The server's learning rate.
        beta_1: The decay of `m`, the running mean of the change.
        beta_2: Nearer to 1 moves `v` more slowly.
        tau: Smaller is more adaptive.
        initial_v: Where `v` starts; by default at `tau**2`, as in the paper.
    """

    lr: PositiveFloat = 0.01
    beta_1: Decay = 0.9
    beta_2: Decay = 0.99
    tau: PositiveFloat = 1e-3
    initial_v: NonNegativeFloat | None = None

    def update_v(self, v: Tensor, square: Tensor) -> None:
        v.addcmul_(square, (v - square).sign_(), value=self.beta_2 - 1)


@hookimpl
def register(registry: Registry) -> None:
    for name, optimizer in {"momentum": Momentum, "adagrad": Adagrad, "adam": Adam, "yogi": Yogi}.items():
        registry.add("server_optimizer", name, optimizer)
