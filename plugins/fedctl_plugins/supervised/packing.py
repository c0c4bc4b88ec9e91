"""Copies between a model's flat buffers and its separate tensors, a whole buffer at a time."""

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from fedctl import Layout, Params

Pieces = list[list[Tensor]]
"""For each flat buffer, the tensors that it holds, flattened."""


@lru_cache(maxsize=4)
def _contents(layout: Layout) -> list[tuple[list[str], list[int]]]:
    """The names and sizes in each flat buffer."""
    contents: list[tuple[list[str], list[int]]] = [([], []) for _ in layout.groups]
    for name, slot in layout.slots.items():
        if not slot.fixed and name not in layout.aliases:
            contents[slot.group][0].append(name)
            contents[slot.group][1].append(slot.size)
    return contents


def pieces_of(layout: Layout, tensors: Mapping[str, Tensor]) -> Pieces:
    """Views of the tensors that travel, or copies of any that are not contiguous."""
    return [[tensors[name].detach().reshape(-1) for name in names] for names, _ in _contents(layout)]


def unpack(params: Params, pieces: Pieces) -> None:
    for flat, (_, sizes), targets in zip(params.flats, _contents(params.layout), pieces, strict=True):
        torch._foreach_copy_(targets, flat.split_with_sizes(sizes))


def pack(like: Params, pieces: Pieces) -> Params:
    params = like.empty_like()
    for flat, (_, sizes), sources in zip(params.writable_flats(), _contents(like.layout), pieces, strict=True):
        torch._foreach_copy_(flat.split_with_sizes(sizes), sources)
    return params
