"""Copies between a model's flat buffers and its separate tensors, a whole buffer at a time."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fedctl import Layout, Params

Pieces = list[list[Tensor]]
"""For each flat buffer, the tensors that it holds, flattened."""


def pieces_of(layout: Layout, tensors: Mapping[str, Tensor]) -> Pieces:
    """Views of the tensors that travel, or copies of any that are not contiguous."""
    return [[tensors[name].detach().flatten() for name in names] for names, _ in layout.contents]


def unpack(params: Params, pieces: Pieces, but: str | None = None) -> None:
    for parts, own in _pairs(params.layout, params.flats, pieces, but):
        torch._foreach_copy_(own, parts)


def pack(params: Params, pieces: Pieces, but: str | None = None) -> Params:
    """Fill `params`, and return it."""
    for parts, own in _pairs(params.layout, params.writable_flats(), pieces, but):
        torch._foreach_copy_(parts, own)
    return params


def _pairs(
    layout: Layout, flats: list[Tensor], pieces: Pieces, but: str | None
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    for flat, (names, sizes), own in zip(flats, layout.contents, pieces, strict=True):
        parts, own = list(flat.split_with_sizes(sizes)), list(own)
        if but in names:
            del parts[names.index(but)], own[names.index(but)]
        if parts:
            yield parts, own
