"""GALA's gossip buffer, for learners that run in their own threads or processes.

A learner numbers its messages and its mixes, and mix m takes the messages numbered m. A learner that waits for mix m
first sends its own message m, so the one that is furthest behind can always go on, however the peers rotate.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fedctl.errors import check_non_negative_int
from fedctl.gossip.board import Board
from fedctl.gossip.outboxes import Model, Outboxes
from fedctl.gossip.topology import Edges, Topology

_VIGIL_SECONDS = 0.1  # a killed process rings no bell


class GossipBuffer:
    """Make one, and hand it to every learner. Each calls it with its own rank, from one thread at a time.

    Args:
        topology: A graph's name, or directed edges ``(sender, receiver)`` between ranks.
        model: A module or a mapping of names to tensors, like those of the learners and on the same device.
        num_learners: The ranks are 0 to ``num_learners - 1``.
        peers_per_itr: How many peers a message goes to; by default one, or with edges all of a rank's own.
        sync_freq: How many mixes in a row a learner may miss before it waits.
        timeout: The most seconds that a call waits before it raises TimeoutError.
    """

    def __init__(
        self,
        topology: str | Edges,
        model: Model,
        num_learners: int,
        peers_per_itr: int | None = None,
        sync_freq: int = 0,
        timeout: float = 60.0,
    ) -> None:
        check_non_negative_int("sync_freq", sync_freq)
        self.topology = Topology(topology, num_learners, peers_per_itr)
        self.topology.require_connected(rotate=True)
        self.sync_freq, self.timeout = sync_freq, _checked(timeout)
        outboxes = Outboxes(model, num_learners)
        self.__setstate__({"_outboxes": outboxes, "_board": Board(num_learners, outboxes.host_bytes)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._board: Board = state["_board"]
        self._outboxes: Outboxes = state["_outboxes"]
        vars(self).update(state)
        self._outboxes.open(self._board.spare)
        self._skipped: set[int] = set()
        self._senders: list[list[int]] = [[] for _ in range(self.topology.size)]
        for sender in range(self.topology.size):
            for receiver in self.topology.table(sender):
                self._senders[receiver].append(sender)

    def write_message(self, rank: int, model: Model, rotate: bool = False) -> bool:
        """Send a copy of the model, to the next peers if ``rotate``. Never blocks.

        Returns False, having done nothing, while a peer has yet to read this learner's last message.
        """
        tensors = self._enter(rank, model)
        self._board.rotating[rank] = bool(rotate)
        return self._write(rank, tensors)

    def aggregate_message(self, rank: int, model: Model, timeout: float | None = None) -> bool:
        """Set the model, in place, to the mean of itself and its in-peers' messages. Returns whether it was mixed.

        If a message is missing, this counts a miss or, after ``sync_freq`` of them in a row, waits.
        """
        tensors, board = self._enter(rank, model), self._board
        seconds = self.timeout if timeout is None else _checked(timeout)
        if self._missing(rank):
            if board.misses[rank] < self.sync_freq:
                board.misses[rank] += 1
                return False

            def missing() -> list[int]:
                if seconds and (rank in self._skipped or self._owes(rank)):
                    self._write(rank, tensors)
                return self._missing(rank)

            self._wait(rank, missing, seconds, "a message from")
        late = self._late(rank)
        if senders := late or self._arrived(rank, int(board.mixed[rank]) + 1):
            board.fence(rank)
            self._outboxes.mix_into(rank, tensors, senders)
            board.fence(rank)
            board.unread[senders, rank] = 0
            board.ring(senders)
        board.mixed[rank] += not late
        board.misses[rank] = 0
        return bool(senders)

    def exchange(self, rank: int, model: Model, rotate: bool = False) -> bool:
        """Write, then aggregate. With a ``sync_freq`` of 0 it waits rather than skip the write: exact lockstep."""
        if not self.write_message(rank, model, rotate) and self.sync_freq == 0:

            def readers() -> list[int]:
                return self._readers(rank) if self._owes(rank) and not self._late(rank) else []

            self._wait(rank, readers, self.timeout, "its message to be read by")
            self.write_message(rank, model, rotate)
        return self.aggregate_message(rank, model)

    def finish(self, rank: int) -> None:
        """Let the peers stop waiting for this learner. The end of its thread or process does the same."""
        self._board.leave([self._checked_rank(rank)])

    def misses(self, rank: int) -> int:
        """How many mixes in a row the learner has missed."""
        return int(self._board.misses[self._checked_rank(rank)])

    def _checked_rank(self, rank: int) -> int:
        if rank not in range(self.topology.size):
            raise ValueError(f"rank must be from 0 to {self.topology.size - 1}, but got {rank!r}")
        return rank

    def _enter(self, rank: int, model: Model) -> list[Tensor]:
        tensors = self._outboxes.travelling(model)
        self._board.attend(self._checked_rank(rank))
        return tensors

    def _owes(self, rank: int) -> bool:
        """Whether its message for its own next mix is unsent. Only then may it wait for readers, who are behind it."""
        return bool(self._board.sent[rank] <= self._board.mixed[rank])

    def _readers(self, rank: int) -> list[int]:
        unread = self._board.unread[rank].tolist()  # a copy: NumPy's searches raise if the row changes under them
        return [peer for peer, number in enumerate(unread) if number and not self._board.is_gone(peer)]

    def _write(self, rank: int, tensors: list[Tensor]) -> bool:
        board = self._board
        self._skipped.add(rank)
        if self._readers(rank):
            return False
        # A peer that has left may come back at any time. Either it sees this flag, or it is seen here.
        board.writing[rank] = 1
        board.fence(rank)
        if self._readers(rank):
            board.writing[rank] = 0
            return False
        board.unread[rank] = 0
        previous = self.topology.out_peers(rank, int(board.rotations[rank]))
        rotations = int(board.rotations[rank] + board.rotating[rank])
        receivers = self.topology.out_peers(rank, rotations)
        self._outboxes.write(rank, tensors, previous)
        board.fence(rank)
        board.unread[rank, receivers] = board.sent[rank] + 1
        board.writing[rank] = 0
        board.fence(rank)
        board.rotations[rank] = rotations
        board.sent[rank] += 1
        self._skipped.discard(rank)
        board.ring(receivers)
        return True

    def _arrived(self, rank: int, step: int) -> list[int]:
        board = self._board
        return [
            peer for peer in self._senders[rank] if not board.writing[peer] and 0 < board.unread[peer, rank] <= step
        ]

    def _late(self, rank: int) -> list[int]:
        """Peers that came back or changed their rotation, and so sent for a mix that is over. They wait on this."""
        return self._arrived(rank, int(self._board.mixed[rank]))

    def _missing(self, rank: int) -> list[int]:
        """The peers whose message for the next mix is still to come, if they go on rotating as they last did."""
        board, missing = self._board, []
        if self._late(rank):
            return []
        for peer in self._senders[rank]:
            if (behind := board.mixed[rank] + 1 - (sent := board.sent[peer])) > 0:
                rotations = int(board.rotations[peer] + behind * board.rotating[peer if sent else rank])
                if rank in self.topology.out_peers(peer, rotations) and not board.is_gone(peer):
                    missing.append(peer)
        return missing

    def _wait(self, rank: int, awaited: Callable[[], list[int]], seconds: float, what: str) -> None:
        deadline = time.monotonic() + seconds
        while peers := awaited():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"learner {rank} waited {seconds:g} s for {what} {peers}")
            self._board.listen(rank, min(left, _VIGIL_SECONDS))


def _checked(timeout: float) -> float:
    if not 0 <= timeout < math.inf:
        raise ValueError(f"timeout must be 0 or more seconds, but got {timeout}")
    return timeout
