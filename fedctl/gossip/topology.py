"""Who sends to whom, as in GALA (Assran et al. 2019)."""

from collections.abc import Callable, Iterable, Sequence

from fedctl.errors import check_non_negative_int, suggestion

Edges = Sequence[Sequence[int | str]]


def _powers(size: int) -> list[int]:
    return [1 << exponent for exponent in range((size - 1).bit_length())]


def _both_ways(hops: Iterable[int]) -> list[int]:
    return [offset for hop in hops for offset in (hop, -hop)]


# In a bipartite graph, these are the offsets of odd ranks. Even ranks go the other way.
_OFFSETS: dict[str, Callable[[int], Iterable[int]]] = {
    "ring": lambda size: [1],
    "fully_connected": lambda size: range(1, size),
    "exponential": lambda size: _both_ways(_powers(size)),
    "linear": lambda size: _both_ways(range(1, size, 2)),
    "bipartite_exponential": lambda size: _both_ways([1, *(1 + power for power in _powers(size)[1:])]),
    "bipartite_linear": lambda size: _both_ways(range(1, size, 2)),
}


class Topology:
    """Each rank has an ordered table of peers, of which it uses ``peers_per_itr`` at a time. Raises ValueError.

    Args:
        graph: A graph's name, or directed edges ``(sender, receiver)`` between ranks.
        size: The number of ranks. A single one has no peers.
        peers_per_itr: By default one, or with edges all of a rank's own.
        names: The ranks' names, which edges may then use.
    """

    def __init__(
        self, graph: str | Edges, size: int, peers_per_itr: int | None = None, names: Sequence[str] = ()
    ) -> None:
        check_non_negative_int("the number of learners", size)
        check_non_negative_int("peers_per_itr", peers_per_itr or 0)
        if size == 0 or peers_per_itr == 0:
            raise ValueError("the number of learners and peers_per_itr must be 1 or more")
        self.size, self._names = size, names
        self._offsets: list[int] | None = None
        if isinstance(graph, str):
            self._offsets, self._alternates = _offsets_of(graph, size), graph.startswith("bipartite")
            self.longest_table = len(self._offsets)
        else:
            self._tables = _tables_of(graph, size, names)
            self._senders = _reversed(self._tables)
            self.longest_table = max(map(len, self._tables))
        self.peers_per_itr = peers_per_itr or (1 if isinstance(graph, str) else self.longest_table)
        if size > 1 and self.peers_per_itr > self.longest_table:
            raise ValueError(f"peers_per_itr is {peers_per_itr}, but nobody has more than {self.longest_table} peers")

    def table(self, rank: int) -> list[int]:
        return self._tables[rank] if self._offsets is None else self._away(rank, self._offsets)

    def out_peers(self, rank: int, rotations: int = 0) -> list[int]:
        if self._offsets is None:
            return self._in_use(self._tables[rank], rotations)
        return self._away(rank, self._in_use(self._offsets, rotations))

    def in_peers(self, rank: int, rotations: int = 0) -> list[int]:
        if self._offsets is None:
            uses_all = self.peers_per_itr >= self.longest_table
            return [sender for sender in self._senders[rank] if uses_all or rank in self.out_peers(sender, rotations)]
        if self._alternates:
            return self.out_peers(rank, rotations)
        return [(rank - offset) % self.size for offset in self._in_use(self._offsets, rotations)]

    def _away(self, rank: int, offsets: list[int]) -> list[int]:
        sign = -1 if self._alternates and rank % 2 == 0 else 1
        return [(rank + sign * offset) % self.size for offset in offsets]

    def _in_use(self, table: list[int], rotations: int) -> list[int]:
        count = min(self.peers_per_itr, len(table))
        start = rotations * count % len(table) if table else 0
        return table[start : start + count] + table[: max(0, start + count - len(table))]

    def require_connected(self, rotate: bool) -> None:
        if gap := self.gap(rotate):
            source, target = (self._names[rank] if self._names else f"rank {rank}" for rank in gap)
            cure = "Each edge goes one way" if self.gap(rotate=True) else "Set rotate, or raise peers_per_itr"
            raise ValueError(f"the graph is disconnected: nothing from {source} ever reaches {target}. {cure}")

    def gap(self, rotate: bool) -> tuple[int, int] | None:
        """Two ranks such that nothing from the first ever reaches the second, if there are any."""
        if self._offsets is not None and (rotate or not self._alternates):
            return None  # each of these graphs holds a ring
        tables = [self.table(rank) if rotate else self.out_peers(rank) for rank in range(self.size)]
        if (rank := _unreached(tables)) is not None:
            return 0, rank
        return None if (rank := _unreached(_reversed(tables))) is None else (rank, 0)


def _offsets_of(graph: str, size: int) -> list[int]:
    if graph not in _OFFSETS:
        raise ValueError(f"unknown topology {graph!r}{suggestion(graph, _OFFSETS)}")
    if graph.startswith("bipartite") and size % 2 and size > 1:
        raise ValueError(f"the topology {graph!r} needs an even number of learners, but there are {size}")
    return list(dict.fromkeys(offset % size for offset in _OFFSETS[graph](size) if offset % size))


def _tables_of(edges: Edges, size: int, names: Sequence[str]) -> list[list[int]]:
    tables: list[dict[int, None]] = [{} for _ in range(size)]
    ranks = {name: rank for rank, name in enumerate(names)}
    for edge in edges:
        if strangers := [end for end in edge if isinstance(end, str) and end not in ranks]:
            raise ValueError(f"{strangers[0]!r} is not a client")
        ends = [ranks[end] if isinstance(end, str) else end for end in edge]
        if len(ends) != 2 or not all(rank in range(size) for rank in ends) or ends[0] == ends[1]:
            raise ValueError(f"the edge {list(edge)} does not join two different ranks from 0 to {size - 1}")
        tables[ends[0]][ends[1]] = None
    return [list(table) for table in tables]


def _reversed(tables: list[list[int]]) -> list[list[int]]:
    senders: list[list[int]] = [[] for _ in tables]
    for sender, table in enumerate(tables):
        for receiver in table:
            senders[receiver].append(sender)
    return senders


def _unreached(tables: list[list[int]]) -> int | None:
    seen, frontier = {0}, {0}
    while frontier:
        frontier = {peer for rank in frontier for peer in tables[rank]} - seen
        seen |= frontier
    return next((rank for rank in range(len(tables)) if rank not in seen), None)
