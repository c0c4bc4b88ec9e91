"""Stacked forms of the operations that `torch.vmap` runs slowly or not at all.

A rule takes the number of members, then the operation's own arguments. Every tensor, in and out, has the members as its
first dimension.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..trees import substitute
from .patches import batch_last, is_batch_last

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # how a loss is reduced
RULES: dict[Any, Callable[..., Any]] = {}


def _rule(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return partial(RULES.setdefault, op)


def _as_channels(x: Tensor, last: bool = True) -> Tensor:
    """(members, batch, channels, ...) to (batch, members * channels, ...), channels last: CPU kernels want it so."""
    if x.dim() != 5 or not last:
        return x.transpose(0, 1).flatten(1, 2).contiguous()
    members, batch, channels, height, width = x.shape
    packed = x.permute(1, 3, 4, 0, 2).contiguous()
    depth = members * channels
    # Explicit strides, because with one channel only they tell the two memory formats apart.
    return packed.as_strided((batch, depth, height, width), (height * width * depth, 1, width * depth, depth))


def _from_channels(members: int, x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unflatten(1, (members, -1)).transpose(0, 1)


def _join(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.flatten(0, 1).contiguous()


def _part(members: int, x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unflatten(0, (members, x.shape[0] // members))


def _part_gradients(members: int, gradients: tuple[Tensor | None, ...], mask: list[bool]) -> tuple[Tensor | None, ...]:
    x, weight, bias = (gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True))
    return _from_channels(members, x), _part(members, weight), _part(members, bias)


def _suits_channels_last(weight: Tensor, x: Tensor) -> bool:
    """The weights must be rearranged too, which pays only if the images are larger. float64 has no such kernels."""
    return weight.numel() <= 2 * x.numel() and x.dtype is not torch.float64


def _is_shared(members: int, *tensors: Tensor | None) -> bool:
    """Whether all members have the same of each, as with a frozen layer."""
    return members > 1 and all(tensor is None or tensor.stride(0) == 0 for tensor in tensors)


@_rule(aten.convolution.default)
def _convolution(members: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    *geometry, groups = options
    if _is_shared(members, weight, bias):
        one = [None if tensor is None else tensor[:1] for tensor in (weight, bias)]
        return _part(members, _convolution(1, x.flatten(0, 1)[None], *one, *options)[0])
    images = _as_channels(x, _suits_channels_last(weight, x))
    return _from_channels(members, aten.convolution(images, _join(weight), _join(bias), *geometry, groups * members))


@_rule(aten.convolution_backward.default)
def _convolution_backward(members: int, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *options: Any) -> Any:
    *geometry, groups, mask = options
    if _is_shared(members, weight) and not any(mask[1:]):
        joined = [tensor.flatten(0, 1)[None] for tensor in (grad, x)]
        return _part(members, _convolution_backward(1, *joined, weight[:1], bias_shape, *options)[0][0]), None, None
    bias_shape = bias_shape and [bias_shape[0] * members]
    images = [_as_channels(tensor, _suits_channels_last(weight, x)) for tensor in (grad, x)]
    gradients = aten.convolution_backward(*images, _join(weight), bias_shape, *geometry, groups * members, mask)
    return _part_gradients(members, gradients, mask)


def _per_channel(op: Any, members: int, *args: Any) -> Any:
    image = args[1] if "backward" in op.__name__ else args[0]
    if is_batch_last(image):  # pooling treats all planes alike, so the batch can stand in for the channels
        result = op(*substitute(args, Tensor, lambda x: batch_last(x).flatten(0, 1).movedim(-1, 1)))
        return substitute(result, Tensor, lambda x: x.unflatten(0, (members, -1)).transpose(1, 2))
    result = op(*substitute(args, Tensor, _as_channels))
    return substitute(result, Tensor, partial(_from_channels, members))


for _op in (
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
    aten._adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.upsample_nearest2d.default,
    aten.upsample_bilinear2d.default,
):
    RULES[_op] = partial(_per_channel, _op)


def _upsample_backward(op: Any, members: int, grad: Tensor, size: Any, shape: list[int], *options: Any) -> Any:
    batch, channels, *area = shape
    return _from_channels(members, op(_as_channels(grad), size, [batch, members * channels, *area], *options))


for _op in (aten.upsample_nearest2d_backward.default, aten.upsample_bilinear2d_backward.default):
    RULES[_op] = partial(_upsample_backward, _op)


@_rule(aten.native_batch_norm.default)
def _batch_norm(
    members: int, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
) -> Any:
    # Training updates the running statistics in place, so they must not be copies.
    running = substitute((mean, var), Tensor, (lambda stat: stat.view(-1)) if training else _join)
    images = _as_channels(x, x.shape[1] > 1)  # instance normalisation comes as a batch of one, with its channels first
    out, *saved = aten.native_batch_norm(images, _join(weight), _join(bias), *running, training, *rest)
    return _from_channels(members, out), *(_part(members, stat) for stat in saved)


@_rule(aten.native_batch_norm_backward.default)
def _batch_norm_backward(members: int, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    images = [_as_channels(tensor, x.shape[1] > 1) for tensor in (grad, x)]
    gradients = aten.native_batch_norm_backward(*images, *substitute(rest, Tensor, _join))
    return _part_gradients(members, gradients, rest[-1])


@_rule(aten.native_group_norm.default)
def _group_norm(members: int, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    batch, channels, area, groups, eps = options
    x = _as_channels(x, last=x.is_cpu)  # the CUDA kernel takes contiguous input only
    results = aten.native_group_norm(
        x, _join(weight), _join(bias), batch, channels * members, area, groups * members, eps
    )
    return substitute(results, Tensor, partial(_from_channels, members))


@_rule(aten.native_group_norm_backward.default)
def _group_norm_backward(members: int, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, *options: Any) -> Any:
    weight, batch, channels, area, groups, mask = options
    tensors = [_as_channels(tensor, last=x.is_cpu) for tensor in (grad, x, mean, rstd)]
    # The channels-last kernel crashes unless it is asked for the input's gradient.
    gradients = aten.native_group_norm_backward(
        *tensors, _join(weight), batch, channels * members, area, groups * members, [True, *mask[1:]]
    )
    return _part_gradients(members, gradients, mask)


@_rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(members: int, grad: Tensor, x: Tensor, shape: list[int], *options: Any) -> Any:
    mean, rstd, weight, _, mask = options
    rows = (members, -1, *shape)
    scaled = grad if weight is None else (grad.reshape(rows) * weight.unsqueeze(1)).reshape(grad.shape)
    mean, rstd = mean.contiguous(), rstd.contiguous()
    grad_x = aten.native_layer_norm_backward(scaled, x, shape, mean, rstd, None, None, [True, False, False])[0]
    grad_weight = (x - mean).mul_(rstd).mul_(grad).reshape(rows).sum(1) if mask[1] else None
    return grad_x, grad_weight, grad.reshape(rows).sum(1) if mask[2] else None


def _attention(op: Any, members: int, *args: Any, attn_mask: Tensor | None = None, **options: Any) -> Any:
    if attn_mask is not None:
        mask = attn_mask if attn_mask.dim() == 5 else attn_mask[:, None, None]
        attn_mask = mask.expand(-1, args[0].shape[1], -1, -1, -1).flatten(0, 1)

    def as_batch(x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return rows if rows.stride(-1) == 1 else rows.contiguous()

    result = op(*substitute(args, Tensor, as_batch), attn_mask=attn_mask, **options)
    return substitute(result, Tensor, partial(_part, members))


for _op in (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
):
    RULES[_op] = partial(_attention, _op)


@_rule(aten.addmm.default)
def _addmm(members: int, bias: Tensor, x: Tensor, weight: Tensor, **scales: Any) -> Tensor:
    bias = bias.reshape(members, *[1] * (3 - bias.dim()), *bias.shape[1:])
    if not _is_shared(members, weight):
        return torch.baddbmm(bias, x, weight, **scales)
    # A frozen weight is the same for all, so one large product does.
    return torch.add(bias * scales.get("beta", 1), x @ weight[0], alpha=scales.get("alpha", 1))


def _table_rows(members: int, indices: Tensor, size: int) -> Tensor:
    """Indices into the members' joined tables. Adding offsets would let a wrong one reach another member's table."""
    rows = torch.arange(members * size, device=indices.device).view(members, size)
    return rows.gather(1, indices.reshape(members, -1).long()).view(indices.shape)


@_rule(aten.embedding.default)
def _embedding(members: int, table: Tensor, indices: Tensor, *_: Any) -> Any:
    if members == 1 or _is_shared(members, table):
        return aten.embedding(table[0], indices)
    return aten.embedding(_join(table), _table_rows(members, indices, table.shape[1]))


@_rule(aten.embedding_dense_backward.default)
def _embedding_backward(members: int, grad: Tensor, indices: Tensor, size: int, padding: int, by_count: bool) -> Any:
    if padding >= 0:
        grad = grad.masked_fill((indices == padding).unsqueeze(-1), 0)
    rows = _table_rows(members, indices, size).flatten()
    return _part(members, aten.embedding_dense_backward(grad.flatten(0, -2), rows, members * size, -1, by_count))


def _example_weights(scores: Tensor, target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    return counted.to(scores.dtype) if class_weights is None else class_weights.gather(1, target * counted) * counted


@_rule(aten.nll_loss_forward.default)
def _nll_loss(members: int, scores: Tensor, target: Tensor, class_weights: Any, reduction: int, ignore: int) -> Any:
    losses = aten.nll_loss_forward(_join(scores), _join(target), None, _NONE, ignore)[0].view(members, -1)
    weights = _example_weights(scores, target, class_weights, ignore)
    total = weights.sum(1)
    if class_weights is not None:
        losses = losses * weights
    if reduction != _NONE:
        losses = losses.sum(1) / total if reduction == _MEAN else losses.sum(1)
    return losses, total


@_rule(aten.nll_loss_backward.default)
def _nll_loss_backward(members: int, grad: Tensor, scores: Tensor, target: Tensor, *options: Any) -> Any:
    class_weights, reduction, ignore, total = options
    grad = (grad / total if reduction == _MEAN else grad).reshape(members, -1).expand_as(target)
    if class_weights is not None:
        grad = grad * _example_weights(scores, target, class_weights, ignore)
    return _part(
        members, aten.nll_loss_backward(_join(grad), _join(scores), _join(target), None, _NONE, ignore, total[0])
    )


def _elementwise_loss_backward(op: Any, members: int, grad: Tensor, x: Tensor, target: Tensor, *options: Any) -> Any:
    reduction, *rest = options
    if reduction != _NONE:
        grad = grad / (x.numel() // members) if reduction == _MEAN else grad
        grad = grad.reshape(members, *[1] * (x.dim() - 1)).expand_as(x)
    return op(grad, x, target, _NONE, *rest)


for _op in (aten.mse_loss_backward.default, aten.smooth_l1_loss_backward.default, aten.huber_loss_backward.default):
    RULES[_op] = partial(_elementwise_loss_backward, _op)
