"""Checksums of data, which tell whether it has changed since a run began, and whether two loads gave the same rows.

Tensors in memory are read whole. Of a dataset that makes its examples on demand, only a few are read.
"""

import contextlib
import dataclasses
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import TensorDataset

from fedctl.hoststate import borrowed_generators
from fedctl.own_generators import with_seeded_generators
from fedctl.participant import Shard, seed_generators
from fedctl.tensorfile import bytes_of

_SAMPLED_EXAMPLES = 32
_SAMPLED_FROM_LISTS = 1024  # whose examples are already in memory
_SAMPLED_BYTES = 16 << 20
_SAMPLED_CLIENTS = 2000
_SAMPLED_LAZY_DATASETS = 16
_WHOLE_BYTES = 2 << 30  # a larger tensor may well be mapped from a file, and not in memory
_BLOCK_BYTES = 4 << 20

Fields = dict[tuple[str, ...], int]  # a checksum for each tensor, number and text of an example, by its place


def checksums_of(shards: Sequence[Shard | None]) -> list[int]:
    """Numbers that change when the shards' sizes, order or contents do."""
    sizes = np.array([len(shard or ()) for shard in shards], dtype=np.int64)
    filled = [shard for shard in _spread(shards, _SAMPLED_CLIENTS) if shard]
    checksums = [zlib.crc32(sizes.data), *(zlib.crc32(shard.indices.data) for shard in filled)]
    datasets = {id(shard.dataset): shard.dataset for shard in filled}
    for dataset in datasets.values():
        if type(dataset) is TensorDataset:
            checksums += map(_checksum, dataset.tensors)
        else:
            checksums += _targets_checksums(dataset)
    lazy = _spread([shard for shard in filled if type(shard.dataset) is not TensorDataset], _SAMPLED_LAZY_DATASETS)
    return checksums + _sample_checksums(lazy)


def _spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: math.ceil(len(items) / most) or 1]


def _targets_checksums(dataset: Any) -> list[int]:
    """Many datasets keep all their labels at hand."""
    with contextlib.suppress(Exception):
        return list(_fields_of(np.asarray(dataset.targets))[0].values())
    return []


def _sample_checksums(shards: Sequence[Shard]) -> list[int]:
    """Each example is read twice. A field that ever differs is random in a way that no seed controls."""
    examples: list[Fields] = []
    unsteady: set[tuple[str, ...]] = set()
    for shard in shards:
        dataset = with_seeded_generators(shard.dataset)
        is_list = type(dataset) is list
        count = (_SAMPLED_FROM_LISTS if is_list else _SAMPLED_EXAMPLES) // len(shards)
        bytes_left = _SAMPLED_BYTES // len(shards)
        for row in _sampled_rows(shard, count):
            fields, size = _fields_of(dataset[row]) if is_list else _read(dataset, row)
            again = fields if is_list else _read(dataset, row)[0]
            unsteady.update(place for place, _ in fields.items() ^ again.items())
            examples.append(fields)
            if (bytes_left := bytes_left - size) < 0:
                break
    return [checksum for fields in examples for place, checksum in sorted(fields.items()) if place not in unsteady]


class Likeness(Enum):
    """What two datasets have in common, row for row."""

    NOTHING = "nothing"
    LABELS = "a field with few values"
    EXAMPLES = "a field that tells examples apart"


def likeness(first: Shard, second: Shard) -> Likeness:
    """Judged by a few rows, at the same positions in both."""
    if len(first) != len(second):
        return Likeness.NOTHING
    samples = []
    for shard in (first, second):
        dataset = with_seeded_generators(shard.dataset)
        samples.append([_read(dataset, row)[0] for row in _sampled_rows(shard, _SAMPLED_EXAMPLES)])
    pairs, found = list(zip(*samples, strict=True)), Likeness.NOTHING
    for place in {place for fields in samples[0] for place in fields}:
        equal = [ours[place] for ours, theirs in pairs if place in ours and ours[place] == theirs.get(place)]
        if 2 * len(set(equal)) > len(pairs):
            return Likeness.EXAMPLES
        if len(equal) == len(pairs) and len(set(equal)) > 1:
            found = Likeness.LABELS
    return found


def _sampled_rows(shard: Shard, count: int) -> list[int]:
    """The first and the last, and others that only the shard's size decides."""
    size = len(shard)
    if size <= count:
        return list(shard.indices.tolist())
    others = (zlib.crc32(str(number).encode()) % size for number in range(count - 2))
    return list(shard.indices[[0, size - 1, *others]].tolist())


def _read(dataset: Any, row: int) -> tuple[Fields, int]:
    """Always under one seed, so that augmentation makes no difference."""
    with borrowed_generators(), contextlib.suppress(Exception):  # training reports a row that cannot be read
        seed_generators(0, torch.device("cpu"))
        return _fields_of(dataset[row])
    return {}, 0


def _fields_of(example: Any) -> tuple[Fields, int]:
    """An example's checksums, and its size in bytes."""
    fields, size = {}, 0
    for place, value in _leaves(example, ()):
        fields[place] = zlib.crc32(value) if isinstance(value, bytes) else _checksum(value)
        size += len(value) if isinstance(value, bytes) else value.numel() * value.itemsize
    return fields, size


def _leaves(value: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor | bytes]]:
    if isinstance(value, Tensor):
        yield place, value
    elif isinstance(value, str):
        if not (os.sep in value and os.path.exists(value)):  # a file's name changes when the data is moved
            yield place, value.encode(errors="replace")
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(part, (*place, str(key)))
    elif isinstance(value, list | tuple) and not all(isinstance(part, int | float) for part in value):
        for position, part in enumerate(value):
            yield from _leaves(part, (*place, str(position)))
    elif isinstance(value, int | float | bytes | list | tuple):
        yield place, repr(value).encode()
    elif hasattr(value, "__array_interface__"):  # also an image
        if (array := np.asarray(value)).dtype.kind in "biufc":
            yield place, array.tobytes()
    elif dataclasses.is_dataclass(value):
        yield from _leaves({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, place)


def _checksum(tensor: Tensor) -> int:
    """Block by block, so that a tensor that is strided, or on a device, is never copied whole."""
    digest = xxhash.xxh3_64(f"{tensor.dtype} {tensor.dim()}".encode())  # thrice as fast as CRC-32
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return digest.intdigest()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    size = tensor.numel() * tensor.itemsize
    blocks = [tensor] if size <= _BLOCK_BYTES else _blocks_of(tensor, size)
    for block in blocks:
        digest.update(bytes_of(block.detach().cpu().resolve_conj()))
    return digest.intdigest()


def _blocks_of(tensor: Tensor, size: int) -> Sequence[Tensor]:
    blocks = tensor.chunk(math.ceil(size / _BLOCK_BYTES))
    return blocks if size <= _WHOLE_BYTES else _spread(blocks, _SAMPLED_EXAMPLES)
