"""Matrix products through oneDNN, on processors where PyTorch's default, MKL, leaves AVX-512 unused."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from .graph import Call

aten = torch.ops.aten

_LEAST_MULTIPLICATIONS = 3_000_000  # below this, oneDNN's cost per call outweighs its kernels
_LEAST_DEPTH = 64  # a shallow product is usually a weight's gradient, which is better fused with its update


def suits_onednn(call: Call) -> bool:
    if call.op not in (aten.mm.default, aten.addmm.default) or call.kwargs:
        return False
    *bias, x, weight = call.args
    return bool(
        x.device.type == "cpu"
        and x.is_contiguous()
        and (weight.is_contiguous() or weight.transposed().is_contiguous())
        and all(value.shape == weight.shape[1:] and value.is_contiguous() for value in bias)
        and x.shape[1] >= _LEAST_DEPTH
        and is_faster(x.size * weight.shape[1], x.dtype)
    )


def onednn_product(*operands: Tensor) -> Tensor:
    """The stacked form of `mm` or `addmm`."""
    products = [affine(x, weight, *bias) for *bias, x, weight in zip(*operands, strict=True)]
    return products[0].unsqueeze(0) if len(products) == 1 else torch.stack(products)


def matrix_product(x: Tensor, weight: Tensor) -> Tensor:
    """For a contiguous `x` on the CPU, and a `weight` that is contiguous or the transpose of that."""
    return affine(x, weight) if is_faster(2 * x.numel() * weight.shape[1], x.dtype) else torch.mm(x, weight)


def is_faster(multiplications: int, dtype: torch.dtype) -> bool:
    return multiplications >= _LEAST_MULTIPLICATIONS and dtype is torch.float32 and _mkl_is_slow()


def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight.T, bias, "none", [], "")
    return product


@cache
def _mkl_is_slow() -> bool:
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return bool(has_both and cpu.get("avx512_f") and "AMD" in cpu.get("cpu_name", ""))
