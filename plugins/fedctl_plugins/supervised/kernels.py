"""Faster forms of two layers, for a forward pass on a CPU that no backward pass follows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .stacking import onednn

_LEAST_LINEAR_WEIGHTS, _LEAST_LINEAR_ROWS = 1 << 15, 100


def faster_kernels(module: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """A block in which the module uses them, if it has a layer that may gain."""
    may_gain = device.type == "cpu" and any(map(_has_faster_kernel, module.modules()))
    return _FasterKernels() if may_gain else nullcontext()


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
