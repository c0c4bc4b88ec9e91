"""Who a job's clients are. Nothing here keeps an object per client, so a million cost no more than a thousand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from fedctl.errors import suggestion


class ClientNames(Sequence[str]):
    def __init__(self, count: int, names: list[str] | None = None) -> None:
        self._count, self._names = count, names
        self._indices = None if names is None else {name: i for i, name in enumerate(names)}

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        return f"site-{range(self._count)[index] + 1}" if self._names is None else self._names[index]

    def find(self, name: object) -> int | None:
        if not isinstance(name, str):
            return None
        if self._indices is not None:
            return self._indices.get(name)
        index = int(name[5:]) - 1 if name[5:].isdecimal() and len(name) < 20 else -1
        return index if 0 <= index < self._count and name == f"site-{index + 1}" else None

    def __contains__(self, name: object) -> bool:
        return self.find(name) is not None


class ClientInfo(str):
    """A client's name, which also carries what the controller knows of it. ``num_samples`` is None when unknown."""

    index: int  # type: ignore[assignment]
    config: Mapping[str, Any]
    num_samples: int | None

    @property
    def name(self) -> str:
        return str(self)


class Roster(Sequence[ClientInfo]):
    """The clients in order. Index it by position or by name."""

    def __init__(
        self, names: ClientNames, config: Mapping[str, Mapping[str, Any]], num_samples: NDArray[np.int64] | None
    ) -> None:
        self.names, self.num_samples, self._config = names, num_samples, config

    def __len__(self) -> int:
        return len(self.names)

    def index_of(self, name: object) -> int:
        if (index := self.names.find(name)) is None:
            raise KeyError(f"there is no client {name!r}{suggestion(str(name), self.names[:30])}")
        return index

    @overload
    def __getitem__(self, key: int | str) -> ClientInfo: ...
    @overload
    def __getitem__(self, key: slice) -> list[ClientInfo]: ...
    def __getitem__(self, key: int | str | slice) -> ClientInfo | list[ClientInfo]:
        if isinstance(key, slice):
            return [self[i] for i in range(len(self))[key]]
        index = self.index_of(key) if isinstance(key, str) else range(len(self))[key]
        info = ClientInfo(self.names[index])
        info.index, info.config = index, self._config.get(info, {})
        info.num_samples = None if self.num_samples is None else int(self.num_samples[index])
        return info

    def __iter__(self) -> Iterator[ClientInfo]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, name: object) -> bool:
        return name in self.names


class Population(NamedTuple):
    """What the optional ``bind(population, rng)`` of a delay, offline rule or sampler is told before the first task."""

    clients: Roster
    model_bytes: int
    delay: Any


@dataclass
class FixedDelay:
    """A ``reply_delay`` written as a number, or as a list with one per client."""

    seconds: float | list[float]

    def __call__(self, client: int, rng: np.random.Generator) -> float:
        return self.seconds[client] if isinstance(self.seconds, list) else self.seconds

    def typical(self, count: int) -> NDArray[np.float64]:
        """Each client's usual delay, for samplers that go by speed."""
        return np.broadcast_to(np.asarray(self.seconds, dtype=np.float64), count)
