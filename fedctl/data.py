"""Loads a job's datasets and shares them out among its clients."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from fedctl.components import Component
from fedctl.errors import Problem, SpecError
from fedctl.participant import Shard, seed_generators
from fedctl.workload import DataSource, Workload, derive_seed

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
        return np.unique(labels.reshape(-1), return_inverse=True)[1].astype(np.int64)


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


def whole(dataset: Any) -> Shard | None:
    if dataset is None:
        return None
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise SpecError([Problem("data", f"expected a dataset with a length, but got a {type(dataset).__name__}")])
    if type(dataset) is Subset and (outer := whole(dataset.dataset)) is not None:  # keeps a TensorDataset in sight
        return Shard(outer.dataset, outer.indices[np.asarray(dataset.indices, dtype=np.int64)])
    return Shard(dataset, np.arange(len(dataset), dtype=np.int64))


def _is_split_in_two(loaded: Any) -> bool:
    """What ``random_split`` returns, which could as well be two clients' data."""
    match loaded:
        case [Subset() as first, Subset() as second] if isinstance(loaded, list):
            return first.dataset is second.dataset and len(first) != len(second)
    return False


class _Source:
    """One loader's datasets. Each of ``train`` and ``test`` is one dataset, or one for each client."""

    def __init__(self, workload: Workload, source: DataSource, shared: bool, agreed: Mapping[Any, Any]) -> None:
        loader, partition, self._holdout = source
        self._workload = workload
        seed_generators(derive_seed(workload.seed, "data"), torch.device("cpu"))
        options = agreed.get(loader.target, {})
        loaded = loader.build(**{name: value for name, value in options.items() if loader.options.get(name) is None})
        if _is_split_in_two(loaded):
            message = "gave a list of two unequal parts of one dataset: return a tuple for (train, test), or a dict"
            raise SpecError([Problem("data", f"{message} by client name")])
        if isinstance(loaded, tuple) and len(loaded) == 2:
            loaded = {"train": loaded[0], "test": loaded[1]}
        elif not (isinstance(loaded, Mapping) and "train" in loaded):
            loaded = {"train": loaded}
        if unknown := loaded.keys() - {"train", "test", "resolved"}:
            raise SpecError([Problem("data", f"gave {sorted(unknown)}, but only 'train' and 'test' would be used")])
        if isinstance(loaded["train"], torch.Tensor | np.ndarray):
            raise SpecError([Problem("data", "expected datasets, not arrays: wrap them in a TensorDataset")])
        self.resolved: Mapping[str, Any] = loaded.get("resolved", {})
        self._named = set(loaded["train"]) if isinstance(loaded["train"], Mapping) else None
        self.train, self.test = self._arranged(loaded["train"]), self._arranged(loaded.get("test"))
        if self._holdout:
            self.test = None
        self._order: NDArray[np.int64] | None = None
        if isinstance(self.train, list) and partition:
            raise SpecError([Problem("data.partition", "this data is already divided among the clients")])
        if isinstance(self.train, Shard) and (shared or partition):
            rule, count, size = partition.build() if partition else iid, len(workload.names), len(self.train)
            rng = np.random.default_rng(derive_seed(workload.seed, "partition"))
            owners = np.asarray(rule(Examples(self.train), count, rng))
            is_index = owners.shape == (size,) and owners.dtype.kind in "iu"
            if not is_index or (size and not 0 <= owners.min() <= owners.max() < count):
                raise SpecError([Problem("data.partition", "a partition must give each example a client's index")])
            owners = owners.astype(np.int64, copy=False)
            # A stable argsort, several times faster: each key holds its own position.
            self._order = self.train.indices[np.sort(owners * size + np.arange(size)) % size]
            self._bounds = np.concatenate([[0], np.bincount(owners, minlength=count).cumsum()])

    def check_covers(self, clients: Iterable[int]) -> None:
        """Data that is divided by name must name each client that depends on it."""
        names = self._workload.names
        if self._named is None:
            return
        if missing := next((names[client] for client in clients if names[client] not in self._named), None):
            advice = "leave it out of clients.names, or give it an empty dataset"
            raise SpecError([Problem("data", f"there is no data for the client {missing!r}; {advice}")])

    def _arranged(self, loaded: Any) -> Shard | list[Shard | None] | None:
        names = self._workload.names
        if isinstance(loaded, Mapping):
            if strangers := [name for name in loaded if name not in names]:
                message = f"there is data for {strangers[0]!r}, which is not a client; list it in clients.names"
                raise SpecError([Problem("data", message)])
            return [whole(loaded.get(name)) for name in names]
        if isinstance(loaded, list) and loaded and all(isinstance(item, Dataset) for item in loaded):
            if len(loaded) != len(names):
                raise SpecError([Problem("data", f"gave a list of {len(loaded)} datasets for {len(names)} clients")])
            return [whole(dataset) for dataset in loaded]
        return whole(loaded)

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
        return Shard(self.train.dataset, self._order[self._bounds[client] : self._bounds[client + 1]])

    def of(self, client: int) -> tuple[Shard | None, Shard | None]:
        """A client's training data, and the test data that is its alone."""
        share = self._share_of(client)
        if share is None or not self._holdout:
            return share, self.test[client] if isinstance(self.test, list) else None
        rng = np.random.default_rng(derive_seed(self._workload.seed, "holdout", client))
        held = rng.permutation(len(share)) < self._held_out(len(share))
        return Shard(share.dataset, share.indices[~held]), Shard(share.dataset, share.indices[held])

    def test_clients(self) -> list[int]:
        if isinstance(self.test, list):
            return [client for client, shard in enumerate(self.test) if shard]
        return np.flatnonzero(self.sizes(held_out=True)).tolist() if self._holdout else []


def _agreed(loaders: list[Component]) -> dict[Any, dict[str, Any]]:
    """By loader, the options that its ``agree`` works out from all its sources together, such as a table's classes."""
    targets: dict[Any, None] = dict.fromkeys(loader.target for loader in loaders if hasattr(loader.target, "agree"))
    return {target: target.agree([each.options for each in loaders if each.target is target]) for target in targets}


class FederatedData:
    """Every client's datasets, or at a real site ``only`` those of some, and the central ``test`` set."""

    def __init__(self, workload: Workload, only: list[int] | None = None) -> None:
        self._names = names = workload.names
        own = {index: source for name, source in workload.own_data.items() if (index := names.find(name)) is not None}
        needs_shared = only is None or not only or any(index not in own for index in only)
        shared = workload.data if needs_shared else None
        own = {index: source for index, source in own.items() if only is None or index in only}
        agreed = _agreed([source.loader for source in (shared, *own.values()) if source]) if own else {}
        self._shared = _Source(workload, shared, True, agreed) if shared else None
        self._own = {index: _Source(workload, source, False, agreed) for index, source in own.items()}
        if self._shared:
            self._shared.check_covers(i for i in (range(len(names)) if only is None else only) if i not in own)
        for index, loaded in self._own.items():
            loaded.check_covers([index])
        self.test = self._shared.test if self._shared and isinstance(self._shared.test, Shard) else None
        self.resolved = self._shared.resolved if self._shared else next(iter(agreed.values()), {})

    def of(self, client: int) -> tuple[Shard | None, Shard | None]:
        """A client's training data, and its own test data."""
        source = self._own.get(client, self._shared)
        if source is None:
            return None, None
        train, test = source.of(client)
        return train, source.test if source is not self._shared and isinstance(source.test, Shard) else test

    def sizes(self) -> NDArray[np.int64] | None:
        if not self._shared and not self._own:
            return None
        sizes = self._shared.sizes() if self._shared else np.zeros(len(self._names), dtype=np.int64)
        for client in self._own:
            sizes[client] = len(self.of(client)[0] or ())
        return sizes

    def test_clients(self) -> Iterator[int]:
        sharing = set(self._shared.test_clients() if self._shared else ()) - self._own.keys()
        return iter(sorted(sharing | {client for client in self._own if self.of(client)[1]}))

    def label_counts(self) -> dict[str, list[int]]:
        """For the first clients whose data is a TensorDataset with class labels."""
        counts = {}
        for client, name in enumerate(self._names[:_DESCRIBED_CLIENTS]):
            shard = self.of(client)[0]
            if shard and type(shard.dataset) is TensorDataset and len(shard.dataset.tensors) > 1:
                labels = shard.dataset.tensors[-1]
                if labels.dtype is torch.int64 and labels.dim() == 1:
                    own = labels.cpu().numpy()[shard.indices]
                    if own.min() >= 0 and own.max() < _DESCRIBED_CLASSES:
                        counts[name] = np.bincount(own).tolist()
        return counts
