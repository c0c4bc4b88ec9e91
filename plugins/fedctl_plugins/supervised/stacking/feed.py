"""Puts each step's examples where the stacked step reads them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batches import READ_AHEAD_BYTES, load_batches, plain_tensors
from ..trees import leaves
from ..turn import Turn
from .compiler import Compiler
from .graph import UnstackableError
from .streams import Stream

Places = Sequence[list[Tensor]]
_BATCHES_AHEAD = 8


class Move(NamedTuple):
    """`steps` steps from `number` on, of the members in rows `start` to `stop`, whose batches have the same size."""

    number: int
    start: int
    stop: int
    batch_size: int
    steps: int = 1


def runs_user_code(turns: Sequence[Turn]) -> bool:
    """Whether loading an example could draw random numbers."""
    return any(plain_tensors(turn.data.dataset) is None for turn in turns)


def feed(
    turns: Sequence[Turn], moves: Sequence[Move], places: Places, compiler: Compiler, streams: Sequence[Stream]
) -> Iterator[Move]:
    """Yield each move once its place holds its examples."""
    dataset, form = turns[0].data.dataset, _form(compiler.examples)
    tensors = plain_tensors(dataset, compiler.device)
    if tensors is not None and all(turn.data.dataset is dataset for turn in turns):
        _check_form(tensors, form)
        return _all_at_once(tensors, turns, moves, places)
    loaders = [load_batches(turn.data.dataset, turn.batches, compiler.device) for turn in turns]
    if runs_user_code(turns):
        # Changing generators is slow, but reading ahead would reorder the draws of the dataset and the model.
        batch_bytes = compiler.example_bytes * max(move.batch_size for move in moves)
        fitting = min(_BATCHES_AHEAD, 1 + READ_AHEAD_BYTES // batch_bytes)
        ahead = 1 if compiler.draws_random_numbers else fitting
        loaders = [_drawing_from(stream, loader, ahead) for stream, loader in zip(streams, loaders, strict=False)]
    return _member_by_member(loaders, moves, places, form)


def _drawing_from(stream: Stream, loader: Iterator[Any], ahead: int) -> Iterator[Any]:
    while True:
        with stream.installed():
            batches = list(islice(loader, ahead))
        if not batches:
            return
        yield from batches


def _all_at_once(
    tensors: Sequence[Tensor], turns: Sequence[Turn], moves: Sequence[Move], places: Places
) -> Iterator[Move]:
    rows = np.concatenate(
        [
            batch
            for move in moves
            for turn in turns[move.start : move.stop]
            for batch in turn.batches[move.number : move.number + move.steps]
        ]
    )
    indices = torch.from_numpy(rows).to(tensors[0].device).split_with_sizes([place[0].shape[0] for place in places])
    is_in_reach = tensors[0].device == places[0][0].device
    for move, index, place in zip(moves, indices, places, strict=True):
        for tensor, target in zip(tensors, place, strict=True):
            if is_in_reach:
                torch.index_select(tensor, 0, index, out=target)
            else:
                target.copy_(tensor.index_select(0, index))
        yield move


def _member_by_member(loaders: list[Iterator[Any]], moves: Sequence[Move], places: Places, form: Any) -> Iterator[Move]:
    for move, place in zip(moves, places, strict=True):
        batches = [batch for loader in loaders[move.start : move.stop] for batch in islice(loader, move.steps)]
        for batch in batches:
            _check_form(batch, form)
        for target, parts in zip(place, zip(*map(leaves, batches), strict=True), strict=True):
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
