"""Whose turn it is in a round of gossip."""

from collections.abc import Collection, Iterator, Sequence

from fedctl import FLModel, Swarm
from fedctl_plugins.replies import has_update


class Rota:
    """A round has a turn for each agent that is there. In lockstep each takes one; otherwise whoever is free does.

    An agent whose turn gave nothing sits out the rest of the round, or it could use up all the turns.
    """

    def __init__(self, swarm: Swarm, names: Sequence[str], lockstep: bool) -> None:
        self._swarm, self._lockstep = swarm, lockstep
        self._ranks = {name: rank for rank, name in enumerate(names)}
        self._lost: dict[int, bool] = swarm.state.setdefault("lost", {})  # False for an agent that had no data
        self._free: list[int] = []
        self._resting: set[int] = set()

    @property
    def answering(self) -> list[str]:
        """The agents that were neither lost nor away in their latest turn."""
        return [name for name, rank in self._ranks.items() if not self._lost.get(rank)]

    def turns(self, available: Collection[str], busy: Collection[str]) -> Iterator[list[int]]:
        """Once for each turn: the ranks to set going. Pass the next result to ``end_turn`` before taking more."""
        self._begin(set(available), set(busy))
        running = len(busy)
        for turn in range(len(self._ranks) - len(self._resting)):
            starting = [] if self._lockstep and turn else self._next(running)
            running += len(starting)
            if not running:
                return
            yield starting
            running -= 1

    def end_turn(self, result: FLModel) -> None:
        rank, trained = self._ranks[str(result.client)], result.params if has_update(result) else None
        self._lost.pop(rank, None)
        if trained is None:
            self._lost[rank] = result.error is not None
            self._resting.add(rank)
        self._free = self._swarm.end_turn(rank, trained)

    def _begin(self, available: set[str], busy: set[str]) -> None:
        idle = {name: r for name, r in self._ranks.items() if name not in busy and r not in self._swarm.waiting}
        self._free = [rank for name, rank in idle.items() if name in available]
        self._resting = {rank for name, rank in idle.items() if name not in available}
        for rank in sorted(self._resting):
            self._lost.setdefault(rank, True)  # one that had no data may only be resting
            self._free += self._swarm.end_turn(rank, None)

    def _next(self, running: int) -> list[int]:
        free = [rank for rank in self._free if rank not in self._resting]
        return free if free or running else [rank for rank in self._swarm.release() if rank not in self._resting]
