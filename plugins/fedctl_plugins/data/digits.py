"""A small real dataset that needs no download."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset


def digits() -> tuple[TensorDataset, TensorDataset]:
    """UCI's handwritten digits (Alpaydin and Kaynak, CC BY 4.0): `(1, 8, 8)` images, 1,437 to train and 360 to test."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64))
    images, labels = rows[:, :-1].reshape(-1, 1, 8, 8).float() / 16, rows[:, -1]
    held_out = torch.arange(len(rows)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), TensorDataset(images[held_out], labels[held_out])
