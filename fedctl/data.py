"""Shares a job's datasets out among its clients."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset

from fedctl.components import Component
from fedctl.errors import Problem, SpecError
from fedctl.fingerprint import checksums_of
from fedctl.loading import agreed_options, load
from fedctl.own_generators import with_seeded_generators
from fedctl.participant import Shard
from fedctl.population import ClientNames
from fedctl.sharers import Override, sharers_among
from fedctl.spec import MAX_CLIENTS
from fedctl.workload import DataSource, Workload, derive_seed

_DEFAULT_NAMES = ClientNames(MAX_CLIENTS)
_DESCRIBED_CLIENTS = 100
_DESCRIBED_CLASSES = 200


class Examples:
    """What a partition sees of a dataset: its length, and ``labels`` if it asks."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """Each example's class, numbered from 0."""
        labels = _labels(self.dataset)
        if labels.size != len(self) or (labels.dtype.kind == "f" and (labels != labels.round()).any()):
            raise SpecError([Problem("data.partition", "this partition needs one class label for each example")])
        _, classes = np.unique(labels.reshape(-1), return_inverse=True)
        return np.asarray(classes, dtype=np.int64)


def _labels(dataset: Any) -> NDArray[Any]:
    if isinstance(dataset, Subset):
        return np.take(_labels(dataset.dataset), dataset.indices, axis=0)
    if type(dataset) is TensorDataset:
        return np.asarray(dataset.tensors[-1])
    if hasattr(dataset, "targets"):
        return np.asarray(dataset.targets)
    items = (dataset[i] for i in range(len(dataset)))
    return np.array([np.asarray(i.get("label", i.get("labels")) if isinstance(i, Mapping) else i[-1]) for i in items])


def iid(examples: Examples, clients: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """The default partition: equal random shares."""
    return rng.permutation(len(examples)) % clients


class _Source:
    """One loader's datasets. Each of ``train`` and ``test`` is one dataset, or one for each client."""

    def __init__(self, workload: Workload, source: DataSource, agreed: Mapping[Any, Any]) -> None:
        self._workload = workload
        self._loader = source.loader
        self._holdout = source.holdout
        self.train, self.test, self._named, self.resolved = load(workload, source.loader, agreed)
        if self._holdout:
            self.test = None
        if isinstance(self.train, list) and source.partition:
            raise SpecError([Problem("data.partition", "this data is already divided among the clients")])
        # Once ``train`` is dealt: its positions, client by client, and where each client's begin.
        self._order: NDArray[np.int64] | None = None
        self._bounds = np.zeros(0, dtype=np.int64)

    def deal(self, partition: Component | None) -> None:
        """Share the training data out, unless it came divided."""
        if not isinstance(self.train, Shard):
            return
        rule, count, size = partition.build() if partition else iid, len(self._workload.names), len(self.train)
        rng = np.random.default_rng(derive_seed(self._workload.seed, "partition"))
        owners = np.asarray(rule(Examples(self.train), count, rng))
        is_index = owners.shape == (size,) and owners.dtype.kind in "iu"
        if not is_index or (size and not 0 <= owners.min() <= owners.max() < count):
            raise SpecError([Problem("data.partition", "a partition must give each example a client's index")])
        owners = owners.astype(np.int64, copy=False)
        # A stable argsort, several times faster: each key holds its own position.
        self._order = np.sort(owners * size + np.arange(size)) % size
        self._bounds = np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])

    def deal_like(self, common: "_Source") -> None:
        """Give each client the rows that it has in ``common``, of which this is another version."""
        self._order, self._bounds = common._order, common._bounds
        options = self._loader.options.items()
        names_own_test = any("test" in name and value != common._loader.options.get(name) for name, value in options)
        if isinstance(common.test, Shard) and not names_own_test:
            self.test = None  # the central test set is no client's own

    def check_covers(self, clients: Iterable[int]) -> None:
        """Data that is divided by name must name each client that depends on it."""
        names = self._workload.names
        if self._named is None:
            return
        if missing := next((names[client] for client in clients if names[client] not in self._named), None):
            advice = "leave it out of clients.names, or give it an empty dataset"
            raise SpecError([Problem("data", f"there is no data for the client {missing!r}; {advice}")])

    def sizes(self, held_out: bool = False) -> NDArray[np.int64]:
        """How many examples each client trains on, or holds out."""
        if self._order is not None:
            sizes = np.diff(self._bounds).astype(np.int64)
        else:
            sizes = np.array([len(self._share_of(i) or ()) for i in range(len(self._workload.names))], dtype=np.int64)
        held = self._held_out(sizes)
        return held if held_out else sizes - held

    def _held_out(self, sizes: NDArray[np.int64] | int) -> NDArray[np.int64]:
        """Rounded to the nearest example, but never a client's last."""
        return np.minimum(np.floor(self._holdout * sizes + 0.5), np.maximum(sizes - 1, 0)).astype(np.int64)

    def _share_of(self, client: int) -> Shard | None:
        if isinstance(self.train, list):
            return self.train[client]
        if self.train is None or self._order is None:
            return self.train
        positions = self._order[self._bounds[client] : self._bounds[client + 1]]
        return Shard(self.train.dataset, self.train.indices[positions])

    def of(self, client: int) -> tuple[Shard | None, Shard | None]:
        """A client's training data, and the test data that is its alone."""
        share = self._share_of(client)
        if share is None or not self._holdout:
            return share, self.test[client] if isinstance(self.test, list) else None
        rng = np.random.default_rng(derive_seed(self._workload.seed, "holdout", self._holdout_key(client)))
        held = rng.permutation(len(share)) < self._held_out(len(share))
        return Shard(share.dataset, share.indices[~held]), Shard(share.dataset, share.indices[held])

    def _holdout_key(self, client: int) -> int | str:
        """It follows from the client's name, so that its held-out rows stay when the list of clients changes."""
        if self._workload.edition == 1:
            return client
        name = str(self._workload.names[client])
        usual_position = _DEFAULT_NAMES.find(name)
        return name if usual_position is None else usual_position

    def test_clients(self) -> list[int]:
        if isinstance(self.test, list):
            return [client for client, shard in enumerate(self.test) if shard]
        return np.flatnonzero(self.sizes(held_out=True)).tolist() if self._holdout else []

    def checksums(self) -> list[object]:
        """Of the examples, and of who has which."""
        train, test = (each if isinstance(each, list) else [each] for each in (self.train, self.test))
        dealt = [] if self._order is None else [zlib.crc32(self._order.data), zlib.crc32(self._bounds.data)]
        return [checksums_of(train), checksums_of(test), dealt, self._holdout]


def _own_sources(workload: Workload, only: list[int] | None) -> dict[int, DataSource]:
    """By client, the overrides that must be loaded to serve ``only`` these clients."""
    names = workload.names
    own = {index: source for name, source in workload.own_data.items() if (index := names.find(name)) is not None}
    if only is None:
        return own
    undecided = {index for index, source in own.items() if source.takes_share is None}
    are_judged_together = len(own) == len(names) and not undecided.isdisjoint(only)
    needed = {*only, *undecided} if are_judged_together else set(only)
    return {index: source for index, source in own.items() if index in needed}


class FederatedData:
    """Every client's datasets, or at a real site ``only`` those of some, and the central ``test`` set."""

    def __init__(self, workload: Workload, only: list[int] | None = None) -> None:
        self._names = names = workload.names
        self._edition = workload.edition
        self._readable: dict[int, Any] = {}  # by the id of a dataset, what clients read in its place
        own = _own_sources(workload, only)
        needs_shared = not only or any(index not in own or own[index].takes_share is not False for index in only)
        shared = workload.data if needs_shared else None
        agreed = agreed_options([source.loader for source in (shared, *own.values()) if source]) if own else {}
        self._shared = None
        if shared:
            self._shared = _Source(workload, shared, agreed)
            self._shared.deal(shared.partition)
            self._shared.check_covers(i for i in (range(len(names)) if only is None else only) if i not in own)
        self._own = {}
        for index, source in own.items():
            loaded = self._own[index] = _Source(workload, source, agreed)
            loaded.check_covers([index])
            if source.partition and source.takes_share is False:
                loaded.deal(source.partition)
        if self._shared and isinstance(self._shared.train, Shard):
            overrides = [Override(index, own[index], loaded.train) for index, loaded in self._own.items()]
            for index in sharers_among(overrides, self._shared.train, workload):
                self._own[index].deal_like(self._shared)
        self.resolved = self._shared.resolved if self._shared else next(iter(agreed.values()), {})

    @cached_property
    def test(self) -> Shard | None:
        """The central test set."""
        return self._to_read(self._shared.test) if self._shared and isinstance(self._shared.test, Shard) else None

    def of(self, client: int) -> tuple[Shard | None, Shard | None]:
        """A client's training data, and its own test data."""
        train, test = self._shards_of(client)
        return self._to_read(train), self._to_read(test)

    def _shards_of(self, client: int) -> tuple[Shard | None, Shard | None]:
        source = self._own.get(client, self._shared)
        if source is None:
            return None, None
        train, test = source.of(client)
        return train, source.test if source is not self._shared and isinstance(source.test, Shard) else test

    def _to_read(self, shard: Shard | None) -> Shard | None:
        """The same rows, with any generators of the dataset's own following the task's seed."""
        if shard is None or self._edition == 1:
            return shard
        key = id(shard.dataset)
        if key not in self._readable:
            self._readable[key] = with_seeded_generators(shard.dataset)
        return Shard(self._readable[key], shard.indices)

    def sizes(self) -> NDArray[np.int64] | None:
        if not self._shared and not self._own:
            return None
        sizes = self._shared.sizes() if self._shared else np.zeros(len(self._names), dtype=np.int64)
        for client in self._own:
            sizes[client] = len(self._shards_of(client)[0] or ())
        return sizes

    def test_clients(self) -> Iterator[int]:
        sharing = set(self._shared.test_clients() if self._shared else ()) - self._own.keys()
        return iter(sorted(sharing | {client for client in self._own if self._shards_of(client)[1]}))

    def fingerprint(self) -> str | None:
        """A text that changes when the data that was loaded here does, wherever it lies. None if there is none."""
        sources = [self._shared, *(self._own[client] for client in sorted(self._own))]
        checksums = [source.checksums() for source in sources if source]
        return hashlib.sha256(repr(checksums).encode()).hexdigest() if checksums else None

    def label_counts(self) -> dict[str, list[int]]:
        """For the first clients whose data is a TensorDataset with class labels."""
        counts = {}
        for client, name in enumerate(self._names[:_DESCRIBED_CLIENTS]):
            shard = self._shards_of(client)[0]
            if shard and type(shard.dataset) is TensorDataset and len(shard.dataset.tensors) > 1:
                labels = shard.dataset.tensors[-1]
                if labels.dtype is torch.int64 and labels.dim() == 1:
                    own = labels.cpu().numpy()[shard.indices]
                    if own.min() >= 0 and own.max() < _DESCRIBED_CLASSES:
                        counts[name] = np.bincount(own).tolist()
        return counts
