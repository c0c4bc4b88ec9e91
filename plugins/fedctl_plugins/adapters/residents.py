"""The live objects that a trainer keeps for each client between its turns."""

import weakref
from collections import defaultdict
from collections.abc import Callable

from fedctl import Client

_MARK = "_resident"  # in client.state, which outlives the process


class Residents[T]:
    """``release`` is called for each object that is dropped, at the latest when the trainer goes."""

    def __init__(self, what: str, release: Callable[[T], None]) -> None:
        self._what, self._release = what, release
        self._live: dict[int, T] = {}
        self._turns: defaultdict[int, set[int]] = defaultdict(set)  # by their seeds, which only a resume repeats
        weakref.finalize(self, _release_all, self._live, release).atexit = False

    def find(self, client: Client) -> T | None:
        return self._live.get(client.index)

    def of(self, client: Client, build: Callable[[], T]) -> T:
        """The client's object. A new one starts under the same seed in whichever turn it is built."""
        if client.index not in self._live:
            if client.state.get(_MARK):
                client.log(f"{self._what} starts afresh, since its process was lost: its variables are new", "warning")
            client.reseed_for("resident", client.index)
            self._live[client.index] = build()
        turns = self._turns[client.index]
        if client.seed in turns:
            client.log(
                f"{self._what} repeats a turn, and its variables keep the turns that the resume undid", "warning"
            )
            turns.clear()
        turns.add(client.seed)
        client.state[_MARK] = True
        return self._live[client.index]

    def drop(self, client: Client) -> None:
        client.state.pop(_MARK, None)
        self._turns.pop(client.index, None)
        if client.index in self._live:
            self._release(self._live.pop(client.index))


def _release_all[T](live: dict[int, T], release: Callable[[T], None]) -> None:
    while live:
        release(live.popitem()[1])
