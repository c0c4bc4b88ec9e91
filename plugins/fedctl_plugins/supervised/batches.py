"""Which examples a client's turn visits, and how they become batches."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, cycle, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from .devices import resident
from .trees import substitute

Rows = NDArray[np.int64]
READ_AHEAD_BYTES = 2 << 20  # the most that a client loads beyond the batch that it needs next
_GATHERED_ROWS = 64


def pass_sizes(examples: int, batch_size: int, least: int = 1) -> list[int]:
    """The batch sizes of one pass over the examples. Fewer than `least` left over join the batch before."""
    full, rest = divmod(examples, batch_size)
    if full and rest < least:
        return [batch_size] * (full - 1) + [batch_size + rest]
    return [batch_size] * full + [rest] * (rest > 0)


def draw_batches(rows: Rows, one_pass: list[int], steps: int, shuffle_seed: int | None) -> list[Rows]:
    """The rows of each step, from as many passes as it takes. Each pass has its own order."""
    passes = range(-(-steps // len(one_pass)))
    generator = None if shuffle_seed is None else np.random.default_rng(shuffle_seed)
    order = np.concatenate([rows if generator is None else generator.permutation(rows) for _ in passes])
    ends = list(accumulate(islice(cycle(one_pass), steps)))
    return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def plain_tensors(dataset: Dataset[Any], device: torch.device | None = None) -> tuple[Tensor, ...] | None:
    """The tensors of a dataset that does nothing but index them. A subclass might transform its examples."""
    if type(dataset) is not TensorDataset:
        return None
    return dataset.tensors if device is None or device.type == "cpu" else resident(dataset, device)


def load_batches(dataset: Dataset[Any], batches: Sequence[Rows], device: torch.device) -> Iterator[Any]:
    tensors = plain_tensors(dataset, device)
    loaded = (_collate(dataset, rows.tolist()) for rows in batches) if tensors is None else _gather(tensors, batches)
    return loaded if device.type == "cpu" else (substitute(batch, Tensor, lambda t: t.to(device)) for batch in loaded)


def _gather(tensors: Sequence[Tensor], batches: Sequence[Rows]) -> Iterator[Any]:
    """Small batches are copied several at a time, since each call costs more than its copy."""
    row_bytes = sum(tensor.numel() // max(1, len(tensor)) * tensor.itemsize for tensor in tensors)
    rows_at_once = min(_GATHERED_ROWS, READ_AHEAD_BYTES // max(1, row_bytes))
    together = max(1, rows_at_once // len(batches[0]))
    for start in range(0, len(batches), together):
        group = batches[start : start + together]
        index, sizes = torch.from_numpy(np.concatenate(group)), [len(rows) for rows in group]
        columns = [tensor.index_select(0, index.to(tensor.device)).split_with_sizes(sizes) for tensor in tensors]
        yield from zip(*columns, strict=True)


def _collate(dataset: Dataset[Any], rows: list[int]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    batch = default_collate(fetch(rows) if fetch else [dataset[row] for row in rows])
    return dict(batch) if isinstance(batch, Mapping) else batch
