"""Filters that shrink an update on its way from a client. ``decode`` trusts nothing that it is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from fedctl import Client, Plan, Problem, Registry, hookimpl

Tensors = dict[str, Tensor]
_BLOCK = 256  # int8 values that share a scale
_PIECE = 1024 * _BLOCK  # worked on at once, so that the steps in between stay in the cache


@dataclass
class Quantize:
    """Sends the change in the weights at a lower precision.

    Args:
        dtype: `bf16` halves a float32 update. `int8`, with a scale for every 256 values, about quarters it.
        error_feedback: Add what was rounded away to the client's next update. Costs a copy of the weights per client.
    """

    dtype: Literal["bf16", "int8"] = "int8"
    error_feedback: bool = True

    def encode(self, tensors: Tensors, client: Client) -> Tensors:
        encoded = dict(tensors)
        for name, tensor in _changes(tensors):
            if self.dtype == "bf16":
                encoded[name] = tensor.bfloat16()
            else:
                encoded[name], encoded[f"{name}.scales"] = _to_int8(tensor)
        return encoded

    def decode(self, tensors: Tensors, max_size: int) -> Tensors:
        decoded = dict(tensors)
        for name, codes in tensors.items():
            if codes.dtype is not (torch.bfloat16 if self.dtype == "bf16" else torch.int8):
                continue
            if codes.dim() != 1 or len(codes) > max_size:
                raise ValueError("quantize: the values do not fit the model")
            if self.dtype == "bf16":
                decoded[name] = codes.float()
                continue
            blocks, scales = _in_blocks(codes), decoded.pop(f"{name}.scales", None)
            if scales is None or scales.dtype is not torch.float32 or scales.shape != (len(blocks),):
                raise ValueError("quantize: the scales do not fit the values")
            decoded[name] = blocks.float().mul_(scales[:, None]).view(-1)[: len(codes)]
        return decoded

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        if _is_followed_by(plan, Quantize, (Quantize, TopK)):
            yield Problem("filters", "quantize goes once, and after top_k, which needs the values as they are")


@dataclass
class TopK:
    """Sends only the largest changes in the weights, chosen over the whole model.

    Args:
        fraction: The share of the weights to send, rounded up.
        error_feedback: Add what was left out to the client's next update. Costs a copy of the weights per client.
    """

    fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    error_feedback: bool = True

    def encode(self, tensors: Tensors, client: Client) -> Tensors:
        encoded = dict(tensors)
        for name, tensor in _changes(tensors):
            size = len(tensor)
            places = _largest(tensor, math.ceil(round(self.fraction * size, 9)))
            encoded[name], encoded[f"{name}.size"] = tensor.index_select(0, places), torch.tensor(size)
            if 32 * len(places) < size < 2**31:
                encoded[f"{name}.places"] = places.int()
            else:  # a bit for each weight is shorter
                mask = np.zeros(size, dtype=np.bool_)
                mask[places.cpu().numpy()] = True
                encoded[f"{name}.places"] = torch.from_numpy(np.packbits(mask))
        return encoded

    def decode(self, tensors: Tensors, max_size: int) -> Tensors:
        decoded = dict(tensors)
        for name, values in _changes(tensors):
            size, places = decoded.pop(f"{name}.size", None), decoded.pop(f"{name}.places", None)
            if size is None or places is None or size.shape != () or size.dtype is not torch.int64:
                raise ValueError("top_k: the values came without their size and places")
            if not 0 <= int(size) <= max_size:
                raise ValueError("top_k: the update is larger than the model")
            max_size -= int(size)
            indices = _indices(places, int(size))
            if values.shape != indices.shape:
                raise ValueError("top_k: the values do not match their places")
            decoded[name] = values.new_zeros(int(size)).index_copy_(0, indices.to(values.device), values)
        return decoded

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        if _is_followed_by(plan, TopK, (TopK,)):
            yield Problem("filters", "top_k goes once")


def _is_followed_by(plan: Plan, first: type, others: tuple[type, ...]) -> bool:
    targets = [stage.target for stage in plan.workload.filters]
    return first in targets and any(target in others for target in targets[targets.index(first) + 1 :])


def _changes(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The values, without what an earlier filter added to describe them."""
    return ((name, tensor) for name, tensor in tensors.items() if tensor.dtype in (torch.float32, torch.float64))


def _in_blocks(flat: Tensor) -> Tensor:
    return (F.pad(flat, (0, -len(flat) % _BLOCK)) if len(flat) % _BLOCK else flat).view(-1, _BLOCK)


def _to_int8(flat: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(flat, dtype=torch.int8), []
    for piece, own_codes in zip(flat.split(_PIECE), codes.split(_PIECE), strict=True):
        blocks = _in_blocks(piece.float())
        scales.append((blocks.abs().amax(dim=1) / 127).clamp_min_(torch.finfo(torch.float32).tiny))
        own_codes.copy_((blocks / scales[-1][:, None]).round_().view(-1)[: len(piece)])
    return codes, torch.cat(scales)


def _largest(flat: Tensor, count: int) -> Tensor:
    """The places of the values that are largest in size, in rising order. Ties go to the first."""
    if not flat.is_cpu or not count:
        return flat.abs().topk(count, sorted=False).indices.sort().values
    values = flat.numpy()  # NumPy's selection is vectorised, and PyTorch's is not
    sizes = np.abs(values)
    sizes.partition(-count)
    least = sizes[-count]
    chosen = np.abs(values, out=sizes) > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return torch.from_numpy(np.flatnonzero(chosen))


def _indices(places: Tensor, size: int) -> Tensor:
    if places.dtype is torch.uint8 and places.shape == ((size + 7) // 8,):
        return torch.from_numpy(np.flatnonzero(np.unpackbits(places.cpu().numpy(), count=size).view(np.bool_)))
    if places.dtype is torch.int32 and places.dim() == 1:
        indices = places.long()
        if (indices.diff(prepend=indices.new_tensor([-1]), append=indices.new_tensor([size])) > 0).all():
            return indices
    raise ValueError("top_k: the places are not rising positions within the model")


@hookimpl
def register(registry: Registry) -> None:
    registry.add("filter", "quantize", Quantize)
    registry.add("filter", "top_k", TopK)
