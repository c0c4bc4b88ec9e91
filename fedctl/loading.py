"""Calls a loader, and makes sense of what it returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from fedctl.components import Component
from fedctl.errors import Problem, SpecError
from fedctl.participant import Shard, seed_generators
from fedctl.workload import Workload, derive_seed

Datasets = Shard | list[Shard | None] | None  # one for everyone, or one for each client
_VALUES = (str, bytes, int, float, type(None), np.generic, np.ndarray, torch.Tensor)
_LOOKED_AT = 100  # of a long list


class Loaded(NamedTuple):
    """``named`` holds the clients that the training data names, if it is divided by name."""

    train: Datasets
    test: Datasets
    named: set[str] | None
    resolved: Mapping[str, Any]


def load(workload: Workload, loader: Component, agreed: Mapping[Any, Any]) -> Loaded:
    """``agreed`` is from ``agreed_options``."""
    seed_generators(derive_seed(workload.seed, "data"), torch.device("cpu"))
    options = agreed.get(loader.target, {})
    loaded = loader.build(**{name: value for name, value in options.items() if loader.options.get(name) is None})
    if _is_split_in_two(loaded):
        message = "gave a list of two unequal parts of one dataset: return a tuple for (train, test), or a dict"
        raise _refusal(f"{message} by client name")
    if isinstance(loaded, tuple) and len(loaded) == 2:
        loaded = {"train": loaded[0], "test": loaded[1]}
    elif not (isinstance(loaded, Mapping) and "train" in loaded):
        loaded = {"train": loaded}
    if unknown := loaded.keys() - {"train", "test", "resolved"}:
        raise _refusal(f"gave {sorted(unknown)}, but only 'train' and 'test' would be used")
    train, test = loaded["train"], loaded.get("test")
    if isinstance(train, torch.Tensor | np.ndarray):
        raise _refusal("expected datasets, not arrays: wrap them in a TensorDataset")
    named = set(train) if isinstance(train, Mapping) else None
    return Loaded(_arranged(train, workload), _arranged(test, workload), named, loaded.get("resolved", {}))


def agreed_options(loaders: list[Component]) -> dict[Any, dict[str, Any]]:
    """By loader, the options that its ``agree`` works out from all its sources together, such as a table's classes."""
    targets: dict[Any, None] = dict.fromkeys(loader.target for loader in loaders if hasattr(loader.target, "agree"))
    return {target: target.agree([each.options for each in loaders if each.target is target]) for target in targets}


def _refusal(message: str) -> SpecError:
    return SpecError([Problem("data", message)])


def _whole(dataset: Any) -> Shard | None:
    if dataset is None:
        return None
    if isinstance(dataset, IterableDataset) or not _is_indexed(dataset):
        raise _refusal(f"expected a dataset with a length, but got a {type(dataset).__name__}")
    if type(dataset) is Subset and (outer := _whole(dataset.dataset)) is not None:  # keeps a TensorDataset in sight
        return Shard(outer.dataset, outer.indices[np.asarray(dataset.indices, dtype=np.int64)])
    return Shard(dataset, np.arange(len(dataset), dtype=np.int64))


def _is_indexed(value: Any) -> bool:
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _is_split_in_two(loaded: Any) -> bool:
    """What ``random_split`` returns, which could as well be two clients' data."""
    match loaded:
        case [Subset() as first, Subset() as second] if isinstance(loaded, list):
            return first.dataset is second.dataset and len(first) != len(second)
    return False


def _arranged(loaded: Any, workload: Workload) -> Datasets:
    names = workload.names
    if isinstance(loaded, Mapping):
        if strangers := [name for name in loaded if name not in names]:
            raise _refusal(f"there is data for {strangers[0]!r}, which is not a client; list it in clients.names")
        return [_whole(loaded.get(name)) for name in names]
    if not (isinstance(loaded, list | tuple) and loaded and _holds_datasets(loaded, workload)):
        return _whole(loaded)
    if isinstance(loaded, tuple):
        raise _refusal(f"gave a tuple of {len(loaded)} datasets: return (train, test), or a list with one per client")
    if len(loaded) != len(names):
        raise _refusal(f"gave a list of {len(loaded)} datasets for {len(names)} clients")
    return [_whole(dataset) for dataset in loaded]


def _holds_datasets(items: list[Any] | tuple[Any, ...], workload: Workload) -> bool:
    """Whether the items are clients' datasets, and not examples. A list can be either, so it may have to ask."""
    if workload.edition == 1:
        return isinstance(items, list) and all(isinstance(item, Dataset) for item in items)
    if isinstance(items[0], tuple) and items[0] and all(isinstance(part, Dataset) for part in items[0]):
        raise _refusal('gave a tuple of datasets for each client: return {"train": [...], "test": [...]}')
    if not all(item is None or _may_be_a_dataset(item) for item in items):
        return False
    if any(isinstance(item, Dataset) for item in items):
        return True
    filled = [item for item in items[:_LOOKED_AT] if item is not None and len(item)]
    lists = [item for item in filled if isinstance(item, list)]
    if any(map(_holds_fields, lists)):
        return False
    hold_examples = len(lists) == len(filled) and not any(isinstance(item[0], _VALUES) for item in lists)
    is_one_each = len(items) == len(workload.names)
    if is_one_each and hold_examples:
        return True
    # A few long lists of examples look like clients that were miscounted. Many short ones are pairs or dialogues.
    looks_like_clients = hold_examples and any(len(item) > len(items) for item in lists)
    if is_one_each or looks_like_clients:
        raise _refusal(
            f"gave a list of {len(items)} lists for {len(workload.names)} clients, and each could be one example or "
            'a client\'s examples: return {"train": {NAME: examples}} for clients, or Subset(examples, '
            "range(len(examples))) to have examples shared out"
        )
    return False


def _may_be_a_dataset(item: Any) -> bool:
    if isinstance(item, Dataset | list):
        return True
    return _is_indexed(item) and not isinstance(item, (tuple, *_VALUES)) and not hasattr(item, "keys")


def _holds_fields(items: list[Any]) -> bool:
    """Whether it is like ``[input, label]``. The examples of a dataset would all be of one kind."""
    kinds = {(type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in items[:_LOOKED_AT]}
    return len(kinds) > 1
