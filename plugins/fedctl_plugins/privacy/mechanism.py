"""One private round: Poisson sampling, clipping and noise."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedctl import FLModel, ModelController, Params, ParamsType, derive_seed
from fedctl_plugins.privacy.accounting import Ledger

Entropy = Callable[[int], bytes]
_PIECE = 1 << 16


def uniform(entropy: Entropy, count: int) -> Tensor:
    """Doubles strictly between 0 and 1."""
    whole = np.frombuffer(entropy(8 * count), dtype="<u8") >> 12
    return torch.from_numpy((whole + 0.5) / 2**52)


class Mechanism:
    """Without a seed there is no generator, so no checkpoint can hold its state."""

    def __init__(
        self,
        workflow: ModelController,
        ledger: Ledger,
        expected_clients: int,
        clip_norm: float,
        delta: float,
        seed: int | None,
    ) -> None:
        self._workflow, self._ledger, self._expected_clients = workflow, ledger, expected_clients
        self._clip_norm, self._delta, self._seed = clip_norm, delta, seed

    def _entropy(self, purpose: str) -> Entropy:
        if self._seed is None:
            return os.urandom
        return np.random.default_rng(derive_seed(self._seed, purpose, self._workflow.current_round)).bytes

    def sample_clients(self) -> list[str]:
        """Each client independently, whether it can be reached or not. There may be none."""
        names = self._workflow.clients.names
        drawn = uniform(self._entropy("sampling"), len(names)) < self._ledger.sampling_rate
        return [names[index] for index in drawn.nonzero().flatten().tolist()]

    def aggregator(self, params: Params) -> "NoisyMean":
        return NoisyMean(params, self._clip_norm, self._release)

    def _release(self, total: list[Tensor]) -> dict[str, Any]:
        """Turn the sum into a noisy mean, in place, and return what may be said of it."""
        self._ledger.charge(self._workflow.current_round)
        entropy, deviation = self._entropy("noise"), self._ledger.noise_multiplier * self._clip_norm
        for piece in (piece for flat in total for piece in flat.split(_PIECE)):
            noise = torch.special.ndtri(uniform(entropy, len(piece)).to(piece.device))
            # Dividing by the number that replied would reveal it.
            piece.copy_(noise.mul_(deviation).add_(piece).div_(self._expected_clients))
        return self._spent()

    def settle(self, model: FLModel) -> None:
        """After the last round. A resume that asks for no more rounds has left the lost ones out of the history."""
        if model.metrics and model.metrics != (spent := self._spent()):
            model.metrics = spent
            self._workflow.save_model(model)

    def _spent(self) -> dict[str, Any]:
        name = "epsilon" if self._seed is None else "nominal_epsilon"
        return {name: self._ledger.epsilon(self._delta), "private": self._seed is None}


class NoisyMean:
    """Every client has the same weight. Buffers and counters are never released: they keep their values."""

    def __init__(self, params: Params, clip_norm: float, release: Callable[[list[Tensor]], dict[str, Any]]) -> None:
        self._start, self._clip_norm, self._release = params.widened(), clip_norm, release
        self._total = [torch.zeros_like(flat) for flat in self._start.real_weights()]

    def add(self, result: FLModel) -> None:
        if result.params is None or result.num_samples == 0:
            return
        changes = [new - old for new, old in zip(result.params.real_weights(), self._start.real_weights(), strict=True)]
        pieces = (piece for change in changes for piece in change.split(_PIECE))
        norm = math.hypot(*(float(torch.linalg.vector_norm(piece, dtype=torch.float64)) for piece in pieces))
        if math.isfinite(norm):
            for total, change in zip(self._total, changes, strict=True):
                total.add_(change, alpha=self._clip_norm / max(norm, self._clip_norm))

    def result(self) -> FLModel:
        """Call it once: each call is a release."""
        metrics, delta = self._release(self._total), self._start.zeros_like()
        for flat, change in zip(delta.real_weights(writable=True), self._total, strict=True):
            flat.copy_(change)
        return FLModel(ParamsType.DIFF, delta, metrics=metrics)
