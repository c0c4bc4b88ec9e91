"""The client's half of SCAFFOLD (Karimireddy et al. 2020)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fedctl import Params, Role

_STATE = "control"


class Control:
    """The server's control variate `c` and this client's `c_k`. `correction` holds `c - c_k` for each weight."""

    def __init__(self, start: Params, server: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        self._start, self._state = start, state
        self._server = start.like(server, take_fixed=False).weight_flats()
        saved = state.get(_STATE) or [torch.zeros_like(flat) for flat in self._server]
        self._own = [own.to(flat.device) for own, flat in zip(saved, self._server, strict=True)]
        differences = (c - own for c, own in zip(self._server, self._own, strict=True))
        groups = zip(start.flats, start.layout.groups, strict=True)
        flats = [next(differences) if group.role is Role.WEIGHT else flat for flat, group in groups]
        slots = start.layout.slots.items()
        self.correction = {name: slot.view(flats) for name, slot in slots if slot.role is Role.WEIGHT}

    def update(self, end: Params, steps: int, sgd_options: Mapping[str, Any], lr_factor: float) -> Params:
        """Move `c_k` on to `c_k - c + (start - end) / (steps * lr)`, and return its change."""
        delta = self._start.zeros_like()
        distance = _effective_steps(steps, sgd_options) * sgd_options["lr"] * lr_factor
        if distance:
            changes = delta.weight_flats(writable=True)
            for change, w, y, c in zip(
                changes, self._start.weight_flats(), end.weight_flats(), self._server, strict=True
            ):
                torch.sub(w, y, out=change).div_(distance).sub_(c)
            self._state[_STATE] = [own + change for own, change in zip(self._own, changes, strict=True)]
        return delta


def _effective_steps(steps: int, options: Mapping[str, Any]) -> float:
    """How far SGD moves on a constant gradient of 1. Momentum goes further than `steps`, which would inflate `c_k`."""
    momentum, velocity, total = options["momentum"], 1.0, 0.0
    for _ in range(steps):
        total += 1 + momentum * velocity if options["nesterov"] else velocity
        velocity = momentum * velocity + 1 - options["dampening"] if momentum else 1.0
    return total
