"""The fixed tensors that a stacked step works on. They are allocated once and reused by every cohort."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedctl import Layout, Params

from ..packing import pack, pieces_of, unpack
from ..trees import leaves
from .compiler import Compiler
from .graph import UnstackableError


class Workspace:
    """Every tensor has a row for each of `width` members."""

    def __init__(self, compiler: Compiler, layout: Layout, width: int) -> None:
        self._compiler, self._layout, self._width = compiler, layout, width
        self.state = {name: tensor.new_zeros(width, *tensor.shape) for name, tensor in compiler.state.items()}
        slots = {name: slot for name, slot in layout.slots.items() if name not in layout.aliases}
        travelling = [name for name, slot in slots.items() if not slot.fixed]
        if slots.keys() != self.state.keys() | compiler.frozen.keys() or not self.state.keys() >= set(travelling):
            raise UnstackableError("the model's tensors are not those of the job's params")
        self._pieces = [pieces_of(layout, {name: t[row] for name, t in self.state.items()}) for row in range(width)]
        self._local = [name for name in self.state if slots[name].fixed]
        self._extra: dict[str, list[Tensor]] = {}
        self._rows: dict[tuple[str, int, int], list[Tensor]] = {}
        self._arenas: list[Tensor] = []
        self._frozen_version: int | None = None
        self.batch_capacity = 0

    def rows(self, purpose: str, start: int, stop: int) -> list[Tensor]:
        """Some members' part of "weights", or of any other purpose's tensors, which are shaped like the weights."""
        if (purpose, start, stop) not in self._rows:
            weights = [self.state[name] for name in self._compiler.trained]
            if purpose not in self._extra:
                self._extra[purpose] = weights if purpose == "weights" else [torch.zeros_like(w) for w in weights]
            self._rows[purpose, start, stop] = [tensor[start:stop] for tensor in self._extra[purpose]]
        return self._rows[purpose, start, stop]

    def reserve(self, batch_size: int) -> None:
        """Make room for batches of this size. Earlier results of `batch` no longer share the memory."""
        examples = leaves(self._compiler.examples)
        self._arenas = [example.new_empty(self._width * batch_size, *example.shape[1:]) for example in examples]
        self.batch_capacity = batch_size

    def batch(self, members: int, batch_size: int) -> list[Tensor]:
        """Where the examples of a step go, member after member."""
        return [arena[: members * batch_size] for arena in self._arenas]

    def load(self, row: int, params: Params, local: Mapping[str, Tensor], but: str | None) -> None:
        unpack(params, self._pieces[row], but)
        for name in self._local:
            self.state[name][row].copy_(local[name])

    def load_frozen(self, params: Params) -> None:
        if params.fixed_version != self._frozen_version:
            for name, tensor in self._compiler.frozen.items():
                tensor.detach().copy_(self._layout.slots[name].view(params.fixed_flats))
            self._frozen_version = params.fixed_version

    def unload(self, row: int, into: Params, but: str | None) -> tuple[Params, dict[str, Tensor]]:
        """A member's travelling tensors, copied, and its local ones, not copied."""
        return pack(into, self._pieces[row], but), {name: self.state[name][row] for name in self._local}
