"""What a trainer knows of the client whose turn it is."""

import random
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset, TensorDataset

from fedctl.spec import EDITION
from fedctl.store import allocator_for
from fedctl.values import decode_value, encode_value
from fedctl.workload import derive_seed


class Shard(Subset[Any]):
    """A client's part of a dataset. ``indices`` is an int64 array."""

    indices: NDArray[np.int64]  # type: ignore[assignment]

    def __init__(self, dataset: Dataset[Any], indices: NDArray[np.int64]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        return _copy_of(self.dataset[self.indices[index].tolist()])

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if type(self.dataset) is TensorDataset:  # one copy of the batch is cheaper than one of each row
            batch = Shard(self.dataset, self.indices[indices]).tensors
            return list(zip(*(tensor.unbind() for tensor in batch), strict=True))
        chosen = self.indices[indices].tolist()
        if fetch_batch := getattr(self.dataset, "__getitems__", None):
            return _copy_of(fetch_batch(chosen))  # type: ignore[no-any-return]
        return [_copy_of(self.dataset[index]) for index in chosen]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """A copy of the client's rows, when the dataset is a ``TensorDataset``."""
        if not isinstance(self.dataset, TensorDataset):
            raise AttributeError(f"a shard of a {type(self.dataset).__name__} has no tensors")
        return tuple(
            tensor.index_select(0, torch.from_numpy(self.indices).to(tensor.device)) for tensor in self.dataset.tensors
        )


def _copy_of(example: Any) -> Any:
    """A dataset may hand out its own rows, and an in-place change would reach whoever this worker serves next."""
    if type(example) in (tuple, list):
        return type(example)(map(_copy_of, example))
    if type(example) is dict:
        return {key: _copy_of(value) for key, value in example.items()}
    if isinstance(example, np.ndarray):
        return example.copy()
    return example.clone() if hasattr(type(example), "clone") else example  # tensors, and graphs of them


def seed_generators(seed: int, device: torch.device) -> None:
    # torch.manual_seed also visits every kind of accelerator, which costs more than a small task.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    np.random.seed(seed >> 32)
    random.seed(seed)


class JobInfo(NamedTuple):
    """What a trainer may know of its job. ``folder`` is where this process finds the job's own modules."""

    name: str = "job"
    seed: int = 0
    num_clients: int = 1
    folder: Path = Path()
    edition: int = EDITION


class Client:
    """One client, for the length of one task.

    ``data`` and ``test_data`` are its datasets, or None. ``seed`` comes from the job's seed, the client and the number
    of tasks that it has been sent.
    """

    def __init__(
        self,
        name: str,
        index: int,
        config: Mapping[str, Any],
        device: torch.device,
        seed: int,
        datasets: Callable[[], tuple[Shard | None, Shard | None]],
        module: Callable[[], nn.Module],
        stored_state: bytes | None = None,
        job: JobInfo = JobInfo(),  # noqa: B008
    ) -> None:
        self.job = job
        self.name, self.index, self.config, self.device, self.seed = name, index, config, device, seed
        self.has_used_module = False
        self.notes: list[tuple[str, str]] = []
        self._load_datasets, self._load_module, self._stored_state = datasets, module, stored_state

    @cached_property
    def _datasets(self) -> tuple[Shard | None, Shard | None]:
        return self._load_datasets()

    @property
    def data(self) -> Shard | None:
        return self._datasets[0]

    @property
    def test_data(self) -> Shard | None:
        return self._datasets[1]

    @property
    def module(self) -> nn.Module:
        """The job's module, holding the received weights. Clients of one process take turns with it."""
        self.has_used_module = True
        return self._load_module()

    @cached_property
    def state(self) -> dict[str, Any]:
        """Follows this client across rounds, workers and resumes. Changes count once the result is delivered."""
        stored = self._stored_state
        return {} if stored is None else dict(decode_value(stored, allocator_for(self.device)))

    def changed_state(self) -> bytes | None:
        """The state to commit, or None if this task never looked at it."""
        if "state" not in self.__dict__ or (not self.state and self._stored_state is None):
            return None
        return encode_value(self.state, "client.state")

    def reseed(self, seed: int | None = None) -> None:
        """Seed torch, NumPy and ``random``: by default, as at the start of this task."""
        seed_generators(self.seed if seed is None else seed, self.device)
        if seed is not None and seed != self.seed and self.job.edition > 1:
            # The engine's own seeds give NumPy only their upper half, in which 1 and 2 do not differ.
            upper, lower = divmod(seed, 2**32)
            np.random.seed([lower, upper] if upper else lower)

    def reseed_for(self, *purpose: object) -> None:
        """Seed the same generators from the job's seed and a purpose, and so alike in every task."""
        seed_generators(derive_seed(self.job.seed, *purpose), self.device)

    def log(self, message: str, level: str = "info") -> None:
        """Add a line to the job's events."""
        self.notes.append((level, message))
