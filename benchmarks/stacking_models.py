"""Everyday models, and random examples of the right shape, for stacking.py."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 10


def noise(rows: int, shape: list[int]):
    return TensorDataset(torch.randn(rows, *shape), torch.randint(CLASSES, (rows,)))


def words(rows: int, vocabulary: int):
    return TensorDataset(torch.randint(vocabulary, (rows, 24)), torch.randint(CLASSES, (rows,)))


def tabular():
    blocks = [(nn.Linear(width, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.2)) for width in (40, 96)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(96, CLASSES))


def _convolution(inputs, outputs, norm, stride=1):
    normalise = nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(4, outputs)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), normalise)


def convnet(norm: str, width: int = 16):
    widths = (1, width), (width, 2 * width)
    blocks = [(_convolution(*pair, norm), nn.ReLU(), nn.MaxPool2d(2)) for pair in widths]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Dropout(0.25), nn.Linear(2 * width * 49, CLASSES))


def fedavg_cnn():
    """The convolutional network of McMahan et al. 2017, with 1.7 million weights."""
    blocks = [(nn.Conv2d(*widths, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((1, 32), (32, 64))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, CLASSES))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = _convolution(inputs, outputs, "batch", stride), _convolution(outputs, outputs, "batch")
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet():
    blocks = _Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    return nn.Sequential(_convolution(3, 16, "batch"), nn.ReLU(), *blocks, *head)


class _Text(nn.Module):
    def __init__(self, vocabulary, middle):
        super().__init__()
        self.embed, self.middle, self.head = nn.Embedding(vocabulary, 48), middle, nn.Linear(48, CLASSES)

    def forward(self, tokens):
        states = self.middle(self.embed(tokens))
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))


def bag(vocabulary: int):
    return _Text(vocabulary, nn.Identity())


def transformer(vocabulary: int, dropout: float = 0.1):
    layers = (nn.TransformerEncoderLayer(48, 4, 96, dropout, batch_first=True) for _ in range(2))
    return _Text(vocabulary, nn.Sequential(*layers))


def lstm(vocabulary: int):
    return _Text(vocabulary, nn.LSTM(48, 48, batch_first=True))


def gru(vocabulary: int):
    return _Text(vocabulary, nn.GRU(48, 48, batch_first=True))
