"""Nested dicts, lists and tuples: the form of batches and of arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BRANCHING = (dict, list, tuple)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _BRANCHING):
        return [tree]
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        found += leaves(branch) if isinstance(branch, _BRANCHING) else [branch]
    return found


def tensor_bytes(tree: Any) -> int:
    """The size of the dense tensors among the leaves."""
    return sum(leaf.nbytes for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.layout is torch.strided)


def substitute(tree: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, with `function` applied to each leaf of type `kind`."""
    if not isinstance(tree, _BRANCHING):
        return function(tree) if isinstance(tree, kind) else tree
    if isinstance(tree, dict):
        return {key: substitute(branch, kind, function) for key, branch in tree.items()}
    branches = [substitute(branch, kind, function) for branch in tree]
    return branches if isinstance(tree, list) else getattr(tree, "_make", tuple)(branches)  # keeps a tuple's names
