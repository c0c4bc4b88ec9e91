"""What safetensors can hold, and its format in memory.

A client's state is encoded and decoded at every turn. The library copies it four times for that, and this twice.
"""

import json
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

# Those that the library both writes and reads, with its names for them.
FILE_DTYPES = {
    torch.bool: "BOOL", torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64",
    torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2", torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64", torch.complex64: "C64",
}  # fmt: skip
_BY_NAME = {name: dtype for dtype, name in FILE_DTYPES.items()}
_AS_PAIRS = "j"  # ends the name of a complex tensor that is stored as pairs of reals


def to_storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(
        (name, tensor) if tensor.dtype in FILE_DTYPES else (name + _AS_PAIRS, torch.view_as_real(tensor))
        for name, tensor in tensors.items()
    )


def from_storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removesuffix(_AS_PAIRS): torch.view_as_complex(tensor) if name.endswith(_AS_PAIRS) else tensor
        for name, tensor in tensors.items()
    }


def bytes_of(tensor: Tensor) -> memoryview:
    """Those of a tensor on the CPU, with no copy if it is contiguous."""
    if not (count := tensor.numel()):
        return memoryview(b"")
    return tensor.contiguous().as_strided([count], [1]).view(torch.uint8).numpy().data


def dumps(tensors: Mapping[str, Tensor]) -> bytes:
    ordered = sorted(to_storable(tensors).items(), key=lambda item: -item[1].itemsize)  # which aligns them all
    entries, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": FILE_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, *(bytes_of(tensor) for _, tensor in ordered)])


class _Writable:
    """Keeps bytes alive, and hides that they are read-only, of which torch would warn."""

    def __init__(self, encoded: bytes) -> None:
        self._array = np.frombuffer(encoded, np.uint8)
        self.__array_interface__ = {**self._array.__array_interface__, "data": (self._array.ctypes.data, False)}


def views_of(encoded: bytes) -> dict[str, Tensor]:
    """The tensors of ``dumps``, in place and only to be read."""
    start = 8 + int.from_bytes(encoded[:8], "little")
    buffer = np.asarray(_Writable(encoded))
    tensors = {}
    for name, entry in json.loads(encoded[8:start]).items():
        dtype, count = _BY_NAME[entry["dtype"]], math.prod(entry["shape"])
        if count < 0 or entry["data_offsets"][1] - entry["data_offsets"][0] != count * dtype.itemsize:
            raise ValueError(f"the size of tensor {name} is not that of its shape")
        flat = (
            torch.frombuffer(buffer, dtype=dtype, count=count, offset=start) if count else torch.empty(0, dtype=dtype)
        )
        tensors[name], start = flat.view(entry["shape"]), start + flat.nbytes
    if start != len(encoded):
        raise ValueError("its tensors do not fill it")
    return from_storable(tensors)
