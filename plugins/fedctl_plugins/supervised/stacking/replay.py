"""Replays a much-used step as a CUDA graph, once a replay has been seen to do what the step does."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .codegen import Step

Run = Callable[[], Tensor]
Capture = Callable[[Run], Run]
"""Returns a replay. It may run the original while it captures."""

_RUNS_BEFORE_CAPTURE = 16  # a graph holds its learning rate, so under a schedule many would never repay their capture
_TOLERANCE = 1e-2  # of the step's own change, as some kernels sum in no fixed order
_ROUNDING = 1e-6


class CudaGraphs:
    """The graphs share their scratch memory, so a replay's output is valid only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool ends with the last graph in it

    def __call__(self, run: Run) -> Run:
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                _warm_up(run)
                with torch.cuda.graph(graph, self._first.pool() if self._first else None, self._stream):
                    output = run()
        finally:
            caller.wait_stream(self._stream)
        self._first = self._first or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _warm_up(run: Run) -> None:
    """An operation that waits for the device raises here, where it does no harm, and not during the capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def capture_for(device: torch.device) -> Capture | None:
    return CudaGraphs(device) if device.type == "cuda" else None


class Replayer:
    """After one capture has failed, it tries no more. `notes` holds what the user has yet to be told."""

    def __init__(self, device: torch.device) -> None:
        self.capture = capture_for(device)
        self.notes: list[tuple[str, str]] = []
        self._has_succeeded = False

    def wrap(self, step: Step, written: Sequence[Tensor]) -> Step:
        """`written` are all the tensors that the step changes."""
        return step if self.capture is None else _Replayed(self, step, list(written))

    def succeed(self) -> None:
        if not self._has_succeeded:
            self._has_succeeded = True
            self.notes.append(("replaying the stacked step as a CUDA graph", "info"))

    def give_up(self, why: str) -> None:
        self.capture = None
        self.notes.append((f"not replaying the stacked step as a CUDA graph: {why}", "warning"))


class _Replayed:
    def __init__(self, owner: Replayer, step: Step, written: list[Tensor]) -> None:
        self._owner, self._step, self._written = owner, step, written
        self._scalars: tuple[float, float] | None = None
        self._runs = 0
        self._untried: Run | None = None
        self._trusted: Run | None = None

    def __call__(self, keep: float, scale: float) -> Tensor:
        if self._scalars != (keep, scale):
            self._scalars, self._runs, self._untried, self._trusted = (keep, scale), 0, None, None
        if self._trusted is not None:
            return self._trusted()
        self._runs += 1
        if self._runs < _RUNS_BEFORE_CAPTURE or (capture := self._owner.capture) is None:
            return self._step(keep, scale)
        before = [tensor.clone() for tensor in self._written]
        # The trial comes a step after the capture, so that it shows a graph that has frozen its inputs.
        replay, self._untried, replayed = self._untried, None, None
        try:
            if replay is None:
                self._untried = capture(lambda: self._step(keep, scale))
            else:
                replayed = [tensor.clone() for tensor in (replay(), *self._written)]
        except RuntimeError as error:
            self._owner.give_up(str(error).partition("\n")[0])
        torch._foreach_copy_(self._written, before)
        losses = self._step(keep, scale)
        if replayed is not None:
            if all(map(_agrees, replayed, (losses, *self._written), (torch.zeros_like(losses), *before))):
                self._trusted = replay
                self._owner.succeed()
            else:
                self._owner.give_up("a replay differs from the step itself")
        return losses


def _agrees(got: Tensor, right: Tensor, before: Tensor) -> bool:
    if torch.equal(got, right):
        return True
    norm = torch.linalg.vector_norm
    return right.is_floating_point() and bool(
        norm(got - right) <= _TOLERANCE * norm(right - before) + _ROUNDING * norm(right)
    )
