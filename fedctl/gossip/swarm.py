"""Gossip among agents whose models one thread holds, as a workflow does. A message is a reference, never a copy."""

import math
from typing import Any

from fedctl.gossip.mixing import Share, distance_from, mix
from fedctl.gossip.topology import Topology
from fedctl.params import Params


class Swarm:
    """After each turn an agent sends its model to its out-peers, and mixes once it has heard from enough in-peers.

    It may miss ``sync_freq`` mixes in a row, and then waits. With ``push_sum`` an agent's model is its numerator over
    its weight. All that changes is in ``state``, which a checkpoint can hold.
    """

    def __init__(
        self,
        topology: Topology,
        start: Params,
        state: dict[str, Any] | None = None,
        *,
        rotate: bool = False,
        sync_freq: int = 0,
        push_sum: bool = False,
    ) -> None:
        self._topology, self._rotate, self._sync_freq, self._push_sum = topology, rotate, sync_freq, push_sum
        self.state = state = {} if state is None else state
        size = topology.size
        self.models: list[Params] = state.setdefault("models", [start] * size)
        self.weights: list[float] = state.setdefault("weights", [1.0] * size)
        self.waiting: dict[int, int] = state.setdefault("waiting", {})  # for how many messages
        self._turns: list[int] = state.setdefault("turns", [0] * size)
        self._misses: list[int] = state.setdefault("misses", [0] * size)
        self._inboxes: list[dict[int, Share]] = state.setdefault("inboxes", [{} for _ in range(size)])

    def end_turn(self, rank: int, trained: Params | None) -> list[int]:
        """Send and, if possible, mix. Returns the agents that are now free to take a turn.

        An agent that trained nothing still passes models on, so losing it does not cut the graph.
        """
        if trained is not None:
            weight = self.weights[rank]  # push-sum adds a turn's change to the numerator
            self.models[rank] = trained if weight == 1 else self.models[rank].lerp(trained, 1 / weight)
        self._turns[rank] += 1
        receivers = self._send(rank)
        # By number and not by name, since agents that are out of step rotate differently.
        self.waiting[rank] = len(self._topology.in_peers(rank, self._rotations(rank)))
        free = [peer for peer in (rank, *receivers) if len(self._inboxes[peer]) >= self.waiting.get(peer, math.inf)]
        self._mix(free)
        if rank in self.waiting and self._misses[rank] < self._sync_freq:
            self._misses[rank] += 1
            del self.waiting[rank]
            free.append(rank)
        return free

    def release(self) -> list[int]:
        """When no more messages can come: the waiting agents mix what they have. Returns them."""
        free = list(self.waiting)
        self._mix(free)
        return free

    def consensus(self) -> tuple[Params, float]:
        """The agents' mean, with push-sum's messages in flight, and their root-mean-square distance from it."""
        shares = list(zip(self.models, self.weights, strict=True))
        if self._push_sum:
            shares += [share for inbox in self._inboxes for share in inbox.values()]
        mean = mix(shares)[0]
        return mean, distance_from(mean, self.models)

    def _rotations(self, rank: int) -> int:
        return self._turns[rank] if self._rotate else 0

    def _send(self, rank: int) -> list[int]:
        receivers = self._topology.out_peers(rank, self._rotations(rank))
        if self._push_sum:
            # Running ahead would otherwise halve the weight in each turn, and so double the turn's effect.
            if self._misses[rank] and self.weights[rank] < 1:
                return []
            self.weights[rank] /= len(receivers) + 1
        share = self.models[rank], self.weights[rank]
        for receiver in receivers:
            inbox = self._inboxes[receiver]
            inbox[rank] = mix([inbox[rank], share]) if self._push_sum and rank in inbox else share
        return receivers

    def _mix(self, ranks: list[int]) -> None:
        last: list[Share] = []
        for rank in ranks:
            inbox = self._inboxes[rank]
            inbox[rank] = self.models[rank], self.weights[rank]
            shares = [inbox.pop(sender) for sender in sorted(inbox)]
            if not _are_same(shares, last):  # where all hear from all, one mean serves them all
                last, (mean, weight) = shares, mix(shares)
            self.models[rank], self.weights[rank], self._misses[rank] = mean, weight if self._push_sum else 1.0, 0
            del self.waiting[rank]


def _are_same(shares: list[Share], others: list[Share]) -> bool:
    return len(shares) == len(others) and all(
        a[0] is b[0] and a[1] == b[1] for a, b in zip(shares, others, strict=True)
    )
