"""Small convolutions as matrix products over patches, since a CPU library's set-up for each call would cost more.

Images are held batch last, as (members, channels, height, width, batch), so that patches are copied in long runs.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from .graph import Call, Graph

aten = torch.ops.aten

_MOST_PATCH_VALUES = 300_000
_MOST_MULTIPLICATIONS = 4_000_000
_CHANNELS_LAST_NORMS = (aten.native_batch_norm.default, aten.native_group_norm.default)
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


def suits_patches(graph: Graph, members: int) -> bool:
    """It is all of a model's convolutions or none: moving images between two layouts costs more than patches save."""
    convolutions = [call for call in graph.calls if call.op is aten.convolution.default]
    is_normalised = any(call.op in _CHANNELS_LAST_NORMS and len(call.reads[0].shape) == 4 for call in graph.calls)
    return not is_normalised and all(_is_small(call, members) for call in convolutions)


def _is_small(convolution: Call, members: int) -> bool:
    (x, weight, *_, transposed, _, groups), [out] = convolution.args, convolution.creates
    if x.device.type != "cpu" or x.dtype is not torch.float32 or len(x.shape) != 4 or transposed or groups != 1:
        return False
    multiplications = members * out.size * prod(weight.shape[1:])
    return bool(multiplications <= _MOST_MULTIPLICATIONS and multiplications / out.shape[1] <= _MOST_PATCH_VALUES)


def convolve_patches(op: Any, *args: Any) -> Any:
    """The stacked form of `convolution` or `convolution_backward`."""
    if op is aten.convolution.default:
        return _forward(*args[:6])
    grad, x, weight, _, stride, padding, dilation, *_, mask = args
    return _backward(grad, x, weight, stride, padding, dilation, mask)


def is_batch_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and batch_last(x, copy=False).is_contiguous()


def batch_last(x: Tensor, copy: bool = True) -> Tensor:
    moved = x.movedim(1, -1)
    return moved.contiguous() if copy else moved


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any) -> Tensor:
    windows = _windows(_padded(x, padding), weight, stride, dilation)
    patches, filters = _as_matrix(windows), weight.flatten(2)
    out = torch.bmm(filters, patches) if bias is None else torch.baddbmm(bias.unsqueeze(2), filters, patches)
    return torch.unflatten(out, 2, windows.shape[4:]).movedim(-1, 1)


def _backward(grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, mask: Any) -> Any:
    rows, images = batch_last(grad).flatten(2), _padded(x, padding)
    windows = _windows(images, weight, stride, dilation)
    grad_x = grad_weight = None
    if mask[0]:
        # Each tap of the kernel writes to a plane of its own, since its windows overlap those of the others.
        taps_down, taps_across = windows.shape[2:4]
        planes = images.new_zeros(taps_down * taps_across, *images.shape)
        steps = list(windows.stride())
        steps[2] += taps_across * planes.stride(0)
        steps[3] += planes.stride(0)
        planes.as_strided(windows.shape, steps).copy_(torch.bmm(weight.flatten(2).mT, rows).view(windows.shape))
        down, across = _pair(padding)
        grad_x = planes.sum(0).narrow(2, down, x.shape[3]).narrow(3, across, x.shape[4]).movedim(-1, 1)
    if mask[1]:
        grad_weight = torch.bmm(rows, _as_matrix(windows).mT).view(weight.shape)
    return grad_x, grad_weight, rows.sum(2) if mask[2] else None


def _padded(x: Tensor, padding: list[int]) -> Tensor:
    down, across = _pair(padding)
    if not down and not across:
        return batch_last(x)
    return torch.constant_pad_nd(batch_last(x, copy=False), (0, 0, across, across, down, down)).contiguous()


def _windows(images: Tensor, weight: Tensor, stride: list[int], dilation: list[int]) -> Tensor:
    """A view of (members, channels, kernel height, kernel width, output height, output width, batch)."""
    for dim, taps, step, gap in zip((2, 3), weight.shape[3:], _pair(stride), _pair(dilation), strict=True):
        images = images.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    return images.permute(0, 1, 5, 6, 2, 3, 4)


def _as_matrix(windows: Tensor) -> Tensor:
    return windows.contiguous().flatten(4).flatten(1, 3)


def _pair(option: list[int]) -> tuple[int, int]:
    return option[0], option[-1]
