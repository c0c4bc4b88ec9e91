"""Puts each step's examples where the stacked step reads them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batches import load_batches, plain_tensors
from ..trees import leaves
from ..turn import Turn
from .graph import UnstackableError
from .streams import Stream


class Move(NamedTuple):
    """Step `number` of the members in rows `start` to `stop`, whose batches have the same size."""

    number: int
    start: int
    stop: int
    batch_size: int


def runs_user_code(turns: Sequence[Turn]) -> bool:
    """Whether loading an example could draw random numbers."""
    return any(plain_tensors(turn.data.dataset) is None for turn in turns)


def feed(
    turns: Sequence[Turn], moves: Sequence[Move], places: Sequence[list[Tensor]], examples: Any, streams: list[Stream]
) -> Iterator[Move]:
    """Yield each move once its place holds its examples."""
    dataset = turns[0].data.dataset
    tensors = plain_tensors(dataset)
    if tensors is None or any(turn.data.dataset is not dataset for turn in turns):
        return _member_by_member(turns, moves, places, _form(examples), streams)
    _check_form(list(tensors), _form(examples))
    return _all_at_once(tensors, turns, moves, places)


def _all_at_once(
    tensors: Sequence[Tensor], turns: Sequence[Turn], moves: Sequence[Move], places: Sequence[list[Tensor]]
) -> Iterator[Move]:
    rows = np.concatenate([turn.batches[move.number] for move in moves for turn in turns[move.start : move.stop]])
    indices = torch.from_numpy(rows).to(tensors[0].device).split_with_sizes([place[0].shape[0] for place in places])
    is_in_reach = tensors[0].device == places[0][0].device
    for move, index, place in zip(moves, indices, places, strict=True):
        for tensor, target in zip(tensors, place, strict=True):
            if is_in_reach:
                torch.index_select(tensor, 0, index, out=target)
            else:
                target.copy_(tensor.index_select(0, index))
        yield move


def _member_by_member(
    turns: Sequence[Turn], moves: Sequence[Move], places: Sequence[list[Tensor]], form: Any, streams: list[Stream]
) -> Iterator[Move]:
    loaders = [load_batches(turn.data.dataset, turn.batches, places[0][0].device) for turn in turns]
    may_be_random = runs_user_code(turns)
    for move, place in zip(moves, places, strict=True):
        batches = []
        for row in range(move.start, move.stop):
            with streams[row].installed() if may_be_random else nullcontext():
                batch = next(loaders[row])
            _check_form(batch, form)
            batches.append(leaves(batch))
        for target, parts in zip(place, zip(*batches, strict=True), strict=True):
            torch.cat(parts, out=target)
        yield move


def _form(batch: Any) -> Any:
    """What two batches must share for their leaves to line up."""
    if isinstance(batch, dict):
        return [(key, _form(branch)) for key, branch in batch.items()]
    if isinstance(batch, list | tuple):
        return [_form(branch) for branch in batch]
    return (batch.shape[1:], batch.dtype) if isinstance(batch, Tensor) else None


def _check_form(batch: Any, form: Any) -> None:
    if _form(batch) != form:
        raise UnstackableError("the examples differ in shape or dtype")
