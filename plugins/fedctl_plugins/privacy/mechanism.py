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
        names, rate, entropy = self._workflow.clients.names, self._ledger.sampling_rate, self._entropy("sampling")
        chosen = torch.tensor([-1.0], dtype=torch.float64)
        # The gaps between those drawn are geometric, so the cost follows their number and not the population's.
        while chosen[-1] < len(names):
            gaps = uniform(entropy, self._expected_clients + 16).log_() / chosen.new_tensor(-rate).log1p()
            chosen = torch.cat([chosen, chosen[-1] + (gaps.floor_() + 1).cumsum(0)])
        return [names[int(index)] for index in chosen[1:].tolist() if index < len(names)]

    def aggregator(self, params: Params) -> "NoisyMean":
        return NoisyMean(params, self._clip_norm, self._release)

    def _release(self, total: list[Tensor]) -> dict[str, Any]:
        """Turn the sum into a noisy mean, in place, and return what may be said of it."""
        self._ledger.charge(self._workflow.current_round)
        entropy, deviation = self._entropy("noise"), self._ledger.noise_multiplier * self._clip_norm
        for piece in total:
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
        self._total = self._start.zeros_like()

    def add(self, result: FLModel) -> None:
        if result.params is None or result.num_samples == 0:
            return
        # In pieces, and subtracting twice, because a whole change would not stay in the cache.
        pairs = list(zip(_pieces(result.params), _pieces(self._start), strict=True))
        changes = ((new - old).double() for new, old in pairs)
        norm = math.sqrt(sum(change.dot(change) for change in changes))
        if math.isfinite(norm):
            for total, (new, old) in zip(_pieces(self._total, writable=True), pairs, strict=True):
                total.add_(new - old, alpha=self._clip_norm / max(norm, self._clip_norm))

    def result(self) -> FLModel:
        """The step to the next model. Call it once: each call is a release."""
        metrics = self._release(_pieces(self._total, writable=True))
        return FLModel(ParamsType.DIFF, self._total, metrics=metrics)


def _pieces(params: Params, writable: bool = False) -> list[Tensor]:
    return [piece for flat in params.real_weights(writable) for piece in flat.split(_PIECE)]
