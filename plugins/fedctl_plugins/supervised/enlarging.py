"""Takes a model through its test data, several batches at a time where that changes nothing but the speed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedctl import Shard

from .batches import load_batches, plain_tensors
from .objective import Outcome
from .trees import leaves, tensor_bytes
from .turn import Recipe

_MOST_BATCHES = 32
_MOST_BYTES = 16 << 20  # of all the tensors that an enlarged batch passes through
# These keep no state, and need little memory beyond their results. Attention is not among them.
_PLAIN_FUNCTIONS = """
    linear conv1d conv2d embedding lstm gru batch_norm layer_norm group_norm dropout dropout2d
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    relu relu6 leaky_relu elu gelu silu tanh sigmoid softmax log_softmax add sub mul div mean sum ne
    view reshape flatten squeeze unsqueeze transpose permute contiguous cat __getitem__ to float long
    __get__ __len__ size dim stride numel is_floating_point
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss huber_loss
"""
_PLAIN = frozenset(_PLAIN_FUNCTIONS.split())


def scored_batches(
    module: nn.Module, data: Shard, recipe: Recipe, device: torch.device
) -> Iterator[tuple[Outcome, int]]:
    """The outcome of each batch, and its number of examples."""

    def outcomes(start: int, size: int) -> Iterator[tuple[Outcome, int]]:
        batches = [data.indices[first : first + size] for first in range(start, len(data), size)]
        for rows, batch in zip(batches, load_batches(data.dataset, batches, device), strict=True):
            yield recipe.objective(module, batch, device), len(rows)

    size = recipe.batch_size
    # With batches of one, examples may differ in shape.
    can_be_joined = size > 1 or plain_tensors(data.dataset) is not None
    if not (can_be_joined and recipe.objective.is_standard and len(data) > 2 * size):
        yield from outcomes(0, size)
        return
    [batch] = load_batches(data.dataset, [data.indices[:size]], device)
    with _Probe() as probe:
        first = recipe.objective(module, batch, device)
    factor = min(_MOST_BATCHES, _MOST_BYTES // max(1, probe.nbytes + tensor_bytes(batch)))
    del batch
    if probe.is_plain and not first.is_models_own and factor > 1:
        enlarged = outcomes(0, size * factor)
        if repeated := _repeating(first, enlarged):
            yield repeated
            yield from enlarged
            return
    yield first, size
    yield from outcomes(size, size)


def _repeating(first: Outcome, enlarged: Iterator[tuple[Outcome, int]]) -> tuple[Outcome, int] | None:
    """The first enlarged batch's outcome, if its further examples made no difference to those of the first batch."""
    try:
        outcome, examples = next(enlarged)
        error = (outcome.prediction[: len(first.prediction)] - first.prediction).abs().max()
    except Exception:  # the model may be built for one batch size, and the job's own batches report any other fault
        return None
    rounding = min(1e-3, 100 * torch.finfo(error.dtype).eps) * first.prediction.abs().max()
    return (outcome, examples) if error <= rounding else None


class _Probe(TorchFunctionMode):
    """While active, adds up the sizes of the tensors that are made, and notes whether all functions are plain ones."""

    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 0
        self.is_plain = True
        self._made: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        changes_an_activation = name.removesuffix("_") in _PLAIN and bool(args) and id(args[0]) in self._made
        self.is_plain &= name in _PLAIN or changes_an_activation
        if self.is_plain:
            self.nbytes += tensor_bytes(result)
            self._made.update(id(leaf) for leaf in leaves(result) if isinstance(leaf, Tensor))
        return result
