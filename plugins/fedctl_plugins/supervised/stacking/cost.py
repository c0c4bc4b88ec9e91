"""Decides what is worth stacking, from sizes alone and never from timing, so that runs of a job decide alike."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..devices import free_bytes
from .graph import Graph

_MIB = 1 << 20
# Stacking saves the cost of calls. On a CPU that stops paying once a step's tensors leave the last-level cache.
_CPU_WIDTH, _CPU_BYTES = 10, 12 * _MIB
# On a GPU a step gets a part of the free memory. The rest is for its members' models, coming and going.
_ACCELERATOR_WIDTH, _ACCELERATOR_PARTS = 128, 8
# Even one client gains from a recorded step, but a larger step's proof takes seconds and several times its memory.
_LARGEST_CPU_STEP = 128 * _MIB
_LARGEST_CPU_BATCHES = 16 * _MIB  # a stacked step works on a copy of its examples
_COMMON_SHARE = 0.25
# A recording must be used a hundred times or so to repay its cost.
_LEAST_RECORDED_SHARE, _LEAST_RECORDED_CLIENTS = 0.01, 4
_MOST_RECORDED_SIZES = 16


def step_bytes(graph: Graph) -> int:
    """The memory that one client's step creates: activations and gradients."""
    return sum(value.nbytes for call in graph.calls for value in call.creates)


def stack_width(nbytes: int, device: torch.device) -> int:
    """How many clients to train in one step."""
    widest, budget = _limits(device)
    return max(1, min(widest, budget // max(1, nbytes)))


def largest_step(device: torch.device) -> int:
    """The most bytes of weights, or of activations and gradients, at which one client's step gains from stacking."""
    return _LARGEST_CPU_STEP if device.type == "cpu" else 2 * _limits(device)[1]


def largest_batches(device: torch.device) -> int:
    """The most bytes of examples that the members of a step may hold together."""
    return _LARGEST_CPU_BATCHES if device.type == "cpu" else _limits(device)[1]


def too_large(nbytes: int) -> str:
    return f"a step works on {nbytes / _MIB:.0f} MiB or more, so stacking would not be faster"


def _limits(device: torch.device) -> tuple[int, int]:
    return (
        (_CPU_WIDTH, _CPU_BYTES)
        if device.type == "cpu"
        else (_ACCELERATOR_WIDTH, free_bytes(device) // _ACCELERATOR_PARTS)
    )


class ShortBatches:
    """What to do with batches shorter than `batch_size`, given that each new shape takes a recording.

    A size that many clients end on is stacked. A rarer one runs for one client at a time: recorded if it comes up
    often and the job has few such sizes, and otherwise through ordinary autograd.
    """

    def __init__(self, shard_sizes: NDArray[np.int64] | Sequence[int], batch_size: int) -> None:
        sizes, clients = np.unique(shard_sizes, return_counts=True)
        ends: Counter[int] = Counter()
        steps = 0
        for size, count in zip(sizes.tolist(), clients.tolist(), strict=True):
            if size > 0:
                ends[size % batch_size] += count
                steps += count * -(-size // batch_size)
        self.stacked = {size for size, count in ends.items() if count >= _COMMON_SHARE * ends.total()}
        least = max(_LEAST_RECORDED_CLIENTS, _LEAST_RECORDED_SHARE * steps)
        frequent = {size for size, count in ends.items() if count >= least}
        self.recorded = self.stacked | frequent if len(frequent) <= _MOST_RECORDED_SIZES else self.stacked
        unrecorded = sum(count for size, count in ends.items() if size and size not in self.recorded)
        self.unrecorded_share = unrecorded / max(1, steps)
