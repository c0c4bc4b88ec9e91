"""How clients behave on the job clock: who can be asked, how long a reply takes, and whether it comes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedctl.model import FLModel
from fedctl.plan import Plan
from fedctl.population import Population, Roster
from fedctl.values import freeze
from fedctl.work import WorkMeter
from fedctl.workload import derive_seed

DROPPED = "lost: the client dropped out"
OFFLINE = "lost: the client was offline"


class IdleClients:
    """What a sampler draws from. ``index in idle`` is cheap; ``indices()`` visits all ``total`` clients."""

    def __init__(
        self, taken: NDArray[np.int32], excluded: Collection[int], among: Sequence[int] | None, offline: Any, now: float
    ) -> None:
        self.total = len(taken)
        self._taken, self._excluded, self._offline, self._now = taken, excluded, offline, now
        self._among = None if among is None else dict.fromkeys(among)

    def __contains__(self, index: int) -> bool:
        if self._taken[index] or index in self._excluded or (self._among is not None and index not in self._among):
            return False
        return self._offline is None or bool(self._offline.online(np.array([index]), self._now)[0][0] <= self._now)

    def candidates(self) -> NDArray[np.int64]:
        """Those that are idle, whether online or not."""
        if self._among is None:
            indices = np.flatnonzero(self._taken == 0)
        else:
            indices = np.fromiter(self._among, np.int64)
            indices = indices[self._taken[indices] == 0]
        return indices[~np.isin(indices, list(self._excluded))] if self._excluded else indices

    def indices(self) -> NDArray[np.int64]:
        indices = self.candidates()
        return indices if self._offline is None else indices[self._offline.online(indices, self._now)[0] <= self._now]


class Conditions:
    """Runs a job's ``reply_delay``, ``dropout``, ``offline`` and ``sampler``, each on a generator of its own.

    A delay is ``delay(client, rng) -> seconds``, or ``of_work(client, work, rng)`` if it has that. A sampler is
    ``sampler(count, idle, rng) -> indices``. An offline rule has ``online(clients, now) -> (starts, ends)``: each
    client's present or next period online. The ``state`` of any of them, if it has one, is checkpointed.
    """

    def __init__(self, plan: Plan, roster: Roster, model_bytes: int, meter: WorkMeter) -> None:
        self._meter = meter if hasattr(plan.delay, "of_work") and plan.spec.edition > 1 else None
        seed, self._simulated = plan.spec.seed, plan.executor.simulates_clients
        self._delay, self._sampler, self._dropout = plan.delay, plan.sampler, plan.spec.clients.dropout
        self.offline = plan.offline if self._simulated else None
        population = Population(roster, model_bytes, plan.delay)
        self._parts = {"delay": plan.delay, "offline": plan.offline, "sampler": plan.sampler}
        for name, part in self._parts.items():
            if hasattr(part, "bind"):
                part.bind(population, np.random.default_rng(derive_seed(seed, "bind", name)))
        self._rngs = {name: np.random.default_rng(derive_seed(seed, name)) for name in ("delay", "dropout", "sampler")}

    def choose(self, count: int, idle: IdleClients) -> list[int]:
        return [int(index) for index in self._sampler(count, idle, self._rngs["sampler"])]

    def fate(self, name: str, client: int, model: FLModel, now: float) -> tuple[float, str | None]:
        """How long a task sent now lasts, and why it is lost, if it is."""
        if not self._simulated:
            return 0.0, None
        if self._meter is None:
            delay = float(self._delay(client, self._rngs["delay"]))
        else:
            delay = float(self._delay.of_work(client, self._meter.work_of(name, client, model), self._rngs["delay"]))
        if not 0 <= delay < math.inf:
            raise ValueError(f"clients.reply_delay gave {delay}, which is not a number of seconds")
        dropped = self._dropout and self._rngs["dropout"].random() < self._dropout
        if self.offline is not None:
            starts, ends = self.offline.online(np.array([client]), now)
            if starts[0] > now or ends[0] < now + delay:
                return 0.0 if starts[0] > now else float(ends[0]) - now, OFFLINE
        return delay, DROPPED if dropped else None

    def capture(self) -> dict[str, Any]:
        return {
            "generators": {name: rng.bit_generator.state for name, rng in self._rngs.items()},
            "states": {
                name: freeze(part.state, f"the {name}'s state")
                for name, part in self._parts.items()
                if hasattr(part, "state")
            },
        }

    def restore(self, captured: dict[str, Any]) -> None:
        for name, state in captured["generators"].items():
            self._rngs[name].bit_generator.state = state
        for name, state in captured["states"].items():
            if hasattr(self._parts[name], "state"):
                self._parts[name].state = state
