"""Reads the IDX files of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedctl import InputPath
from fedctl_plugins.data.sources import refusal

_UNSIGNED_BYTES = b"\0\0\x08"
_MAX_BYTES = 4 << 30
_CHUNK = 16 << 20


def idx(path: InputPath) -> tuple[TensorDataset, TensorDataset | None]:
    """A folder of MNIST-style files, plain or gzipped, as float32 `(1, H, W)` images in [0, 1].

    Args:
        path: Holds `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, and optionally the `t10k` or `test` pair.
    """
    if not path.is_dir():
        raise refusal(f"{path} is not a folder")
    if (train := _split(path, "train")) is None:
        raise refusal(f"{path} has no train-images-idx3-ubyte, plain or as .gz")
    return train, _split(path, "(t10k|test)")


def _split(folder: Path, split: str) -> TensorDataset | None:
    image_file, label_file = _find(folder, f"{split}-images.idx3"), _find(folder, f"{split}-labels.idx1")
    if image_file is None and label_file is None:
        return None
    if image_file is None or label_file is None:
        raise refusal(f"{image_file or label_file} has no file of {'labels' if image_file else 'images'} beside it")
    images, labels = _read(image_file, 3), _read(label_file, 1)
    if len(images) != len(labels):
        raise refusal(f"{image_file} has {len(images)} images, but {label_file.name} has {len(labels)} labels")
    pixels = np.divide(images.numpy(), 255, dtype=np.float32)  # in one pass, where torch would take two
    return TensorDataset(torch.from_numpy(pixels).unsqueeze(1), labels.long())


def _find(folder: Path, stem: str) -> Path | None:
    pattern = re.compile(rf"(?!\.)(.*[-_])?{stem}-ubyte(\.gz)?")
    files = sorted(file for file in folder.iterdir() if pattern.fullmatch(file.name) and file.is_file())
    if len({file.name.removesuffix(".gz") for file in files}) > 1:
        raise refusal(f"{folder} holds more than one dataset: {', '.join(file.name for file in files)}")
    return files[0] if files else None


def _read(path: Path, dimensions: int) -> torch.Tensor:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != _UNSIGNED_BYTES + bytes([dimensions]) or len(header) < 4 + 4 * dimensions:
                raise refusal(f"{path} is not an IDX file of unsigned bytes in {dimensions} dimensions")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if (size := math.prod(shape)) > _MAX_BYTES:
                raise refusal(f"{path} claims {size} bytes, and the limit is {_MAX_BYTES >> 30} GB")
            if not size:
                raise refusal(f"{path} is empty: its shape is {shape}")
            content = bytearray()
            while len(content) <= size and (chunk := file.read(_CHUNK)):  # so that a false header costs no memory
                content += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise refusal(f"cannot read {path}: {error}") from None
    if len(content) != size:
        raise refusal(f"{path} is {'shorter' if len(content) < size else 'longer'} than its header says")
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).reshape(shape))
