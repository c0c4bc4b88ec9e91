"""What the benchmarks need beyond fedctl's built-in parts."""

from pathlib import Path

import torch
from torch.utils.data import Subset

from definitions import BATCH, LR
from fedctl import FLModel
from fedctl_plugins.data.idx import idx


class Blob(torch.nn.Module):
    """Float32 zeros: by default, 400 MB."""

    def __init__(self, tensors: int = 100, size: int = 1_000_000):
        super().__init__()
        for i in range(tensors):
            self.register_parameter(f"t{i}", torch.nn.Parameter(torch.zeros(size)))


class AddOne:
    def train(self, model, client):
        for tensor in model.params.values():
            tensor.add_(1.0)
        return model


def first_rows(path: Path, rows: int):
    train, test = idx(path)
    return Subset(train, range(rows)), test


class Idle:
    def train(self, model, client):
        return model


class PlainLoop:
    """The plain loop's training step, as a user's own trainer."""

    def train(self, model, client):
        module, (images, labels) = client.module, client.data.tensors
        optimizer = torch.optim.SGD(module.parameters(), lr=LR)
        for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(x), y).backward()
            optimizer.step()
        return FLModel(params=module.state_dict())
