"""Scores a model on a client's examples."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedctl import Shard

from .batches import load_batches, plain_tensors
from .stacking import onednn
from .trees import leaves
from .turn import Recipe

# With no activations kept for a backward pass, a batch several times the training one takes no more memory.
_MAX_GROWTH = 32
_BATCH_BYTES = 1 << 20
_LEAST_LINEAR_WEIGHTS, _LEAST_LINEAR_ROWS = 1 << 15, 100


def score(module: nn.Module, data: Shard, recipe: Recipe, device: torch.device) -> dict[str, float]:
    objective = recipe.objective
    loss_sum, right, answers = 0.0, 0, 0
    start, size = 0, recipe.batch_size
    # With batches of one, examples may differ in shape.
    may_grow = size > 1 or plain_tensors(data.dataset) is not None
    may_gain = device.type == "cpu" and any(map(_has_faster_kernel, module.modules()))
    module.eval()
    # Not inference mode: a tensor that the model caches there could never be used in training.
    with torch.no_grad(), _FasterKernels() if may_gain else nullcontext():
        while len(rows := data.indices[start : start + size]):
            [batch] = load_batches(data.dataset, [rows], device)
            outcome = objective(module, batch, device)
            loss_sum += float(outcome.loss) * objective.weight(len(rows))
            if counts := objective.accuracy(outcome):
                right, answers = right + counts[0], answers + counts[1]
            if start == 0 and may_grow and outcome.prediction is not None:
                nbytes = sum(leaf.nbytes for leaf in leaves([batch, outcome.prediction]) if isinstance(leaf, Tensor))
                size *= max(1, min(_MAX_GROWTH, _BATCH_BYTES // max(1, nbytes)))
            start += len(rows)
    return {"test_loss": loss_sum / len(data)} | ({"test_accuracy": right / answers} if answers else {})


def _has_faster_kernel(layer: nn.Module) -> bool:
    is_wide = isinstance(layer, nn.Linear) and layer.in_features * layer.out_features >= _LEAST_LINEAR_WEIGHTS
    return is_wide or isinstance(layer, nn.Conv2d)


class _FasterKernels(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = None
        if not torch.is_grad_enabled():  # a model may turn it on for itself
            if func is F.max_pool2d and len(args) == 2:
                result = _pool_tiles(*args, **kwargs)
            elif func is F.linear and len(args) == 3:
                result = _large_linear(*args)
        return func(*args, **kwargs) if result is None else result


def _large_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.is_nested or x.numel() < _LEAST_LINEAR_ROWS * weight.shape[-1] or torch.is_autocast_enabled("cpu"):
        return None
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_plain = all(
        type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided and t.dtype is x.dtype and t.is_contiguous()
        for t in tensors
    )
    fits = is_plain and weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return onednn.affine(x, weight.T, bias) if fits and onednn.is_faster(x.numel() * len(weight), x.dtype) else None


def _pool_tiles(x: Tensor, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **flags: bool) -> Any:
    """Max pooling over square tiles that do not overlap, or None if that is not what was asked for.

    PyTorch's kernel spends most of its time finding indices that only a backward pass would read.
    """
    if (
        not isinstance(size, int)
        or size < 2
        or (stride or size, padding, dilation) != (size, 0, 1)
        or any(flags.values())
    ):
        return None
    for dim in (-2, -1):
        tiles = x.unfold(dim, size, size).unbind(-1)
        x = torch.maximum(tiles[0], tiles[1])
        for tile in tiles[2:]:
            torch.maximum(x, tile, out=x)
    return x
