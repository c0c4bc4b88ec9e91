"""Counts the rounds that a run has released, and turns the count into epsilon."""

import json
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

from fedctl import JobError

_COUNT = "released_rounds"


class Ledger:
    """A resume takes ``state`` back to a checkpoint, but not the file: a round that is run twice is paid for twice.

    Without a ``path`` the noise is seeded, so a replay releases nothing new and ``state`` is enough.
    """

    def __init__(self, path: Path | None, state: dict[str, Any], sampling_rate: float, noise_multiplier: float) -> None:
        self.sampling_rate, self.noise_multiplier = sampling_rate, noise_multiplier
        self._path, self._state = path, state
        checkpointed = state.get(_COUNT, 0)
        spent = _read(path) if path else Counter({(sampling_rate, noise_multiplier): checkpointed})
        if spent.total() < checkpointed:
            raise JobError(f"{path} lists {spent.total()} of at least {checkpointed} rounds, so epsilon is unknown")
        state[_COUNT] = spent.total()
        self._one_round = _accountant(sampling_rate, noise_multiplier)
        self._rounds = spent.pop((sampling_rate, noise_multiplier), 0)
        # A run that is resumed before its first checkpoint may change its options.
        self._earlier = sum(count * _accountant(*setting).rdp for setting, count in spent.items())

    def charge(self, round_: int) -> None:
        """Call before the round's model can leave the workflow."""
        if self._path is not None:
            entry = {"round": round_, "sampling_rate": self.sampling_rate, "noise_multiplier": self.noise_multiplier}
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(entry), file=file, flush=True)
                os.fsync(file.fileno())
        self._rounds += 1
        self._state[_COUNT] += 1

    def epsilon(self, delta: float) -> float:
        from dp_accounting.rdp import compute_epsilon

        # Rényi divergences add up, which spares composing the same event in every round.
        divergences = self._earlier + self._rounds * self._one_round.rdp
        return float(compute_epsilon(self._one_round.orders, divergences, delta)[0])


def _read(path: Path) -> Counter[tuple[float, float]]:
    with path.open("ab+") as file:
        file.seek(0)
        whole = (content := file.read())[: content.rfind(b"\n") + 1]
        file.truncate(len(whole))  # a torn line's round was never released
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    try:
        return Counter((e["sampling_rate"], e["noise_multiplier"]) for e in map(json.loads, whole.splitlines()))
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{path} is damaged, so epsilon is unknown") from None


def _accountant(sampling_rate: float, noise_multiplier: float) -> Any:
    """One that has seen a single round."""
    import dp_accounting

    event = dp_accounting.PoissonSampledDpEvent(sampling_rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    # It warns of orders that it leaves out through absl, which configures the host's logging if nobody else has.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return dp_accounting.rdp.RdpAccountant().compose(event)
    finally:
        logging.root.removeHandler(placeholder)
