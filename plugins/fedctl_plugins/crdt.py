"""FedCRDT's state: a moving average of round means, in which a late upload revises the term of its own round."""

import math
from collections.abc import Container
from typing import Any

from fedctl import Params


class RoundAverage:
    """`(1 - alpha) ** r * initial + sum(alpha * (1 - alpha) ** (r - t) * mean[t])`, over the rounds `t` from 1 to `r`.

    All that it knows lies in ``state``. Given ``mean_size``, the clients' mean number of examples, a round's mean is
    federer's own: each model is scaled by ``examples / mean_size``, and the sum is divided by the count.

    Sums are kept as weighted means, each with its share of the whole, so a tensor that nobody changes stays exact.
    """

    def __init__(self, state: dict[str, Any], initial: Params, alpha: float, mean_size: float | None = None) -> None:
        self._state, self._alpha, self._mean_size = state, alpha, mean_size
        if "closed" not in state:
            state.update(closed=initial.widened(), share=1.0, open={}, round=0)

    @property
    def open_rounds(self) -> list[int]:
        return list(self._state["open"])

    def begin_round(self) -> None:
        state = self._state
        state["share"] *= 1 - self._alpha
        state["round"] += 1
        state["open"][state["round"]] = {"mean": None, "examples": 0, "count": 0}

    def add(self, params: Params, examples: float, age: int) -> None:
        """Take in an upload for the round ``age`` before this one, unless that round is closed."""
        if (term := self._state["open"].get(self._state["round"] - age)) is None:
            return
        term["examples"] += examples
        term["count"] += 1
        mean = term["mean"]
        term["mean"] = params.widened() if mean is None else mean.lerp_(params, examples / term["examples"])

    def close_all_but(self, ages: Container[int]) -> None:
        """Fold the other rounds into one model. The view stays as it is."""
        for number in self.open_rounds:
            if self._state["round"] - number not in ages:
                self._state["share"] = self._add_term(self._state["closed"], self._state["share"], number)
                del self._state["open"][number]

    def view(self) -> Params:
        """The global model. Its coefficients sum to 1 once the present round has an upload."""
        view: Params = self._state["closed"].snapshot()
        share = self._state["share"]
        for number in self.open_rounds:
            share = self._add_term(view, share, number)
        return (view if math.isclose(share, 1) else view * share).narrowed()

    def _add_term(self, total: Params, share: float, number: int) -> float:
        """Mixes a round into ``total``, in place, and returns their joint share."""
        term, own = self._state["open"][number], self._alpha * (1 - self._alpha) ** (self._state["round"] - number)
        if (mean := term["mean"]) is None or not own:
            return share
        if self._mean_size is not None:
            mean = mean.snapshot()
            for flat in mean.weight_flats(writable=True):  # buffers are only ever averaged
                flat.mul_(term["examples"] / term["count"] / self._mean_size)
        total.lerp_(mean, own / (share + own))
        return float(share + own)
