"""Ordinary training code that knows nothing of fedctl, apart from where it finds a dataset."""

import torch
from torch.utils.data import DataLoader, Subset

from fedctl_plugins.data.digits import digits
from fedctl_plugins.models import mlp


def new_net():
    return mlp(sizes=[64, 16, 10])


def load_data(part, parts):
    examples = digits()[0]
    return DataLoader(Subset(examples, range(part, len(examples), parts)), batch_size=32, shuffle=True)


def train(net, loader, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
