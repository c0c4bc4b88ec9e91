"""What the silo and cyclic workloads need beyond fedctl's built-in parts."""

from pathlib import Path

import torch
from torch.utils.data import Subset

from fedctl_plugins.data.idx import idx


class Blob(torch.nn.Module):
    """100 tensors of 1M float32 zeros: 400 MB."""

    def __init__(self):
        super().__init__()
        for i in range(100):
            self.register_parameter(f"t{i}", torch.nn.Parameter(torch.zeros(1_000_000)))


class AddOne:
    def train(self, model, client):
        for tensor in model.params.values():
            tensor.add_(1.0)
        return model


def first_rows(path: Path, rows: int):
    train, test = idx(path)
    return Subset(train, range(rows)), test
