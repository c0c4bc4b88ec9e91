"""Runs the turns of a cohort through the stacked step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedctl import Client, FLModel, Params, Shard, local_tensors

from ..batches import READ_AHEAD_BYTES, load_batches
from ..pooling import pool
from ..trees import tensor_bytes
from ..turn import Recipe, Turn
from .codegen import Step
from .compiler import Compiler
from .cost import ShortBatches, largest_batches, largest_step, stack_width, step_bytes, too_large
from .eligibility import check_module
from .feed import Move, feed, runs_user_code
from .graph import UnstackableError
from .lookahead import LEAST_STEPS, WINDOW_ROWS
from .replay import Replayer
from .streams import Stream
from .updates import Update, extra_copies, is_plain_sgd, is_stackable, update_key
from .workspace import Workspace

_TRIAL_EXAMPLES = 64
_MOST_UNRECORDED_STEPS = 1 / 3


class Stacker:
    """Building one proves that the job can be stacked and, unless a `cohort_size` is given, that it pays."""

    def __init__(
        self, params: Params, client: Client, recipe: Recipe, shard_sizes: NDArray[np.int64], cohort_size: int | None
    ) -> None:
        data, device = client.data, torch.empty(0, device=client.device).device  # with its index
        if data is None or len(data) == 0:
            raise UnstackableError("there are no examples to try the stacked step on")
        if not is_stackable(recipe):
            raise UnstackableError(f"the optimizer {recipe.optimizer} has no stacked form")
        self._layout, self._objective = params.layout, recipe.objective
        self._short = ShortBatches(shard_sizes, recipe.batch_size)
        batch_size = min(recipe.batch_size, int(np.max(shard_sizes, initial=len(data))))
        check_module(client.module)
        example_bytes = tensor_bytes(list(load_batches(data.dataset, [data.indices[:1]], device)))
        batches_that_fit = largest_batches(device) // max(1, example_bytes * batch_size)
        most_bytes = math.inf if cohort_size else largest_step(device)
        if cohort_size is None and self._short.unrecorded_share > _MOST_UNRECORDED_STEPS:
            raise UnstackableError("many batches are short, and their sizes vary")
        if cohort_size is None and not batches_that_fit:
            raise UnstackableError(too_large(example_bytes * batch_size))
        if (model_bytes := tensor_bytes(params.flats + params.fixed_flats)) > most_bytes:
            raise UnstackableError(too_large(model_bytes))
        self._compiler = Compiler(client.module, recipe.objective, _trial_examples(data, batch_size, device), device)
        nbytes = step_bytes(self._compiler.graph(batch_size, most_bytes))
        self.unreached = self._compiler.unreached
        if is_plain_sgd(recipe) and batch_size * LEAST_STEPS <= WINDOW_ROWS:
            layer = self._compiler.input_layer(batch_size)
            nbytes = step_bytes(layer.graph) if layer else nbytes
        weight_bytes = sum(self._compiler.state[name].nbytes for name in self._compiler.trained)
        width = stack_width(nbytes + (1 + extra_copies(recipe)) * weight_bytes, device)
        width = max(1, min(width, batches_that_fit))
        # A width of 1 still gains from the recorded step, but a cohort of 1 means the ordinary loop.
        self.cohort_size = cohort_size or max(2, width)
        self._width = min(width, self.cohort_size)
        self._compiler.program(min(2, self._width), batch_size)
        with suppress(torch.OutOfMemoryError):  # then the first cohort halves the width
            self._space = Workspace(self._compiler, self._layout, self._width)
        self._replayer = Replayer(device)
        self._streams = [Stream(device) for _ in range(self._width)]
        self._steps: dict[tuple[str, int, int, int, int, bool], tuple[Step, list[Tensor]]] = {}

    @cached_property
    def _space(self) -> Workspace:
        return Workspace(self._compiler, self._layout, self._width)

    def halve(self, members: int) -> int:
        """A step of this many members did not fit in memory. Returns the new width."""
        self._width = max(1, min(members, self._width) // 2)
        self._steps.clear()
        vars(self).pop("_space", None)
        self._replayer = Replayer(self._compiler.device)  # lets the graphs' memory go
        return self._width

    def groups(self, turns: Sequence[Turn]) -> Iterator[list[Turn]]:
        """The turns that go through the workspace together: the longest first, so those still training are adjacent."""
        turns = sorted(turns, key=lambda turn: (update_key(turn), -len(turn.batches), -len(turn.data)))
        count = -(-len(turns) // self._width)
        for number in range(count):
            yield turns[len(turns) * number // count : len(turns) * (number + 1) // count]

    def train(self, turns: Sequence[Turn]) -> list[FLModel]:
        """If this raises, no client's state has changed."""
        space = self._space
        self._check(turns)
        space.load_frozen(turns[0].model.params)
        updates: list[Update] = []
        moves = list(self._joined(self._moves(turns), turns))
        first, last = (self._input_weight(move, len(turns)) for move in (moves[0], moves[-1]))
        for row, turn in enumerate(turns):
            space.load(row, turn.model.params, local_tensors(turn.model.params, turn.client), but=first)
        for _, alike in groupby(turns, update_key):
            members = list(alike)
            updates += [Update(space, members, len(updates), self._compiler.trained)] * len(members)
        results = [turn.model.params.empty_like() for turn in turns]

        if (largest := max(move.batch_size * move.steps for move in moves)) > space.batch_capacity:
            space.reserve(largest)
            self._steps.clear()
        steps = [self._step(move, turns[move.start].recipe, updates[move.start].sink) for move in moves]
        is_all_recorded = all(self._is_recorded(move.batch_size, turns[move.start].recipe) for move in moves)
        if self._compiler.draws_random_numbers or runs_user_code(turns) or not is_all_recorded:
            for turn, stream in zip(turns, self._streams, strict=False):
                turn.client.reseed()
                stream.capture()

        # For each step and member, the loss and its count. A step that a member does not take counts for nothing.
        longest = max(len(turn.batches) for turn in turns)
        losses = torch.zeros(longest, len(turns), 2, dtype=torch.float64, device=self._compiler.device)
        fed = feed(turns, moves, [place for _, place in steps], self._compiler, self._streams)
        with torch.inference_mode():
            for move, (step, _) in zip(fed, steps, strict=True):
                number, start, stop = move.number, move.start, move.stop
                ends = first if move is moves[0] else None, last if move is moves[-1] else None
                with self._in_place(move, turns, results, *ends) if any(ends) else nullcontext():
                    losses[number : number + move.steps, start:stop] = updates[start].apply(step, start, stop, number)
        while self._replayer.notes:
            turns[0].client.log(*self._replayer.notes.pop(0))
        trained = [space.unload(row, result, but=last) for row, result in enumerate(results)]
        rows = zip(turns, trained, map(pool, losses.transpose(0, 1).tolist()), strict=True)
        return [turn.finish(*tensors, loss) for turn, tensors, loss in rows]

    def _input_weight(self, move: Move, members: int) -> str | None:
        """The weight that this move, as a turn's first or last, can take from the tasks or put in the results."""
        layer = self._compiler.input_layer(move.batch_size) if move.steps > 1 else None
        name = list(self._compiler.state)[layer.weight] if layer and move.stop - move.start == members else None
        return None if name is None or self._layout.slots[name].fixed else name

    def _in_place(
        self, move: Move, turns: Sequence[Turn], results: Sequence[Params], first: str | None, last: str | None
    ) -> AbstractContextManager[None]:
        layer, slots = self._compiler.input_layer(move.batch_size), self._layout.slots
        assert layer is not None
        sources = [slots[first].view(turn.model.params.flats) for turn in turns] if first else ()
        return layer.rerouted(
            sources, [slots[last].view(params.writable_flats()) for params in results] if last else ()
        )

    def _check(self, turns: Sequence[Turn]) -> None:
        first = turns[0].model.params
        for turn in turns:
            params = turn.model.params
            if turn.recipe.objective is not self._objective:
                raise UnstackableError("a task overrides the loss")
            if params.layout is not self._layout:
                raise UnstackableError("a task's params are not laid out as the job's model is")
            is_other_base = self._compiler.frozen and params.fixed_version != first.fixed_version
            if is_other_base and not all(map(torch.equal, params.fixed_flats, first.fixed_flats)):
                raise UnstackableError("the members' frozen parameters differ")

    def _moves(self, turns: Sequence[Turn]) -> Iterator[Move]:
        """All take their first step, then their second, and so on. Neighbours share a move whenever they can."""
        sizes = [[len(rows) for rows in turn.batches] for turn in turns]
        updates = list(map(update_key, turns))
        for number in range(max(map(len, sizes))):
            start = 0
            kinds = [(own[number] if number < len(own) else 0, u) for own, u in zip(sizes, updates, strict=True)]
            for (size, _), run in groupby(kinds):
                stop = start + len(list(run))
                if size and (size == turns[start].recipe.batch_size or size in self._short.stacked):
                    yield Move(number, start, stop, size)
                elif size:
                    yield from (Move(number, row, row + 1, size) for row in range(start, stop))
                start = stop

    def _joined(self, moves: Iterator[Move], turns: Sequence[Turn]) -> Iterator[Move]:
        """Runs of moves of one shape, as windows of several steps wherever `lookahead` applies."""
        # Reading ahead would reorder the draws of the dataset and the model.
        may_read_ahead = not (self._compiler.draws_random_numbers and runs_user_code(turns))
        may_read_ahead &= self._compiler.example_bytes * WINDOW_ROWS <= READ_AHEAD_BYTES
        for (start, stop, size), alike in groupby(moves, lambda move: move[1:4]):
            run = list(alike)
            windows = -(-len(run) // max(1, WINDOW_ROWS // size))
            is_worthwhile = len(run) // windows >= LEAST_STEPS and size == turns[start].recipe.batch_size
            if (
                is_worthwhile
                and may_read_ahead
                and is_plain_sgd(turns[start].recipe)
                and turns[start].control is None
                and self._looks_ahead(stop - start, size)
            ):
                for first, last in pairwise(len(run) * window // windows for window in range(windows + 1)):
                    yield run[first]._replace(steps=last - first)
            else:
                yield from run

    def _looks_ahead(self, members: int, batch_size: int) -> bool:
        try:
            return bool(self._compiler.input_layer(batch_size) and self._compiler.program(members, batch_size, True))
        except UnstackableError:
            return False

    def _is_recorded(self, batch_size: int, recipe: Recipe) -> bool:
        return batch_size == recipe.batch_size or batch_size in self._short.recorded

    def _step(self, move: Move, recipe: Recipe, sink: str) -> tuple[Step, list[Tensor]]:
        """A move's step, and where its examples go."""
        _, start, stop, size, steps = move
        is_recorded = self._is_recorded(size, recipe)
        key = sink, start, stop, size, steps, is_recorded
        if key not in self._steps:
            space, compiler, members = self._space, self._compiler, stop - start
            program = compiler.program(members, size, steps > 1) if is_recorded else compiler.unrecorded
            place = space.batch(members, size * steps)
            state, sinks = [tensor[start:stop] for tensor in space.state.values()], space.rows(sink, start, stop)
            inputs = [*state, *(tensor.detach() for tensor in compiler.frozen.values())]
            inputs += [tensor.unflatten(0, (members, size * steps)) for tensor in place]
            step = program(inputs, sinks, self._streams[start:stop])
            if is_recorded and not compiler.draws_random_numbers:  # a graph cannot follow each member's generator
                step = self._replayer.wrap(step, state if sink == "weights" else state + sinks)
            self._steps[key] = step, place
        return self._steps[key]


def _trial_examples(data: Shard, batch_size: int, device: torch.device) -> Any:
    """One more than a batch, so that trials differ, and from all over the data, which may be sorted."""
    count = min(batch_size + 1, _TRIAL_EXAMPLES, len(data))
    [examples] = load_batches(data.dataset, [data.indices[np.arange(count) * len(data) // count]], device)
    return examples
