"""Copies between a model's flat buffers and its separate tensors, a whole buffer at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedctl import Layout, Params

Pieces = list[list[Tensor]]
"""For each flat buffer, the tensors that it holds, flattened."""


def pieces_of(layout: Layout, tensors: Mapping[str, Tensor]) -> Pieces:
    """Views of the tensors that travel, or copies of any that are not contiguous."""
    return [[tensors[name].detach().reshape(-1) for name in names] for names, _ in layout.contents]


def unpack(params: Params, pieces: Pieces) -> None:
    for flat, (_, sizes), targets in zip(params.flats, params.layout.contents, pieces, strict=True):
        torch._foreach_copy_(targets, flat.split_with_sizes(sizes))


def pack(like: Params, pieces: Pieces) -> Params:
    params = like.empty_like()
    for flat, (_, sizes), sources in zip(params.writable_flats(), like.layout.contents, pieces, strict=True):
        torch._foreach_copy_(flat.split_with_sizes(sizes), sources)
    return params
