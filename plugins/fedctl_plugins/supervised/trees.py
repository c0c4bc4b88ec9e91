"""Nested dicts, lists and tuples: the form of batches and of arguments."""

from collections.abc import Callable, Iterator
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def substitute(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, with `function` applied to each leaf of type `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: substitute(branch, kind, function) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [substitute(branch, kind, function) for branch in tree]
        return branches if isinstance(tree, list) else getattr(tree, "_make", tuple)(branches)  # keeps a tuple's names
    return tree
