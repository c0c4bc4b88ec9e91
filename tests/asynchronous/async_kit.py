"""Toy clients for the asynchronous workflows."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from support import events


def sized(sizes: list[int]):
    """Data of which only the sizes matter."""
    return {"train": [TensorDataset(torch.zeros(size, 1), torch.zeros(size)) for size in sizes]}


class TowardsTarget:
    def __init__(self, lr: float = 0.5):
        self.lr = lr

    def train(self, model, client):
        for name, target in client.config["target"].items():
            model.params[name].lerp_(torch.tensor(target), self.lr)
        return model


class Mixed(nn.Module):
    """A tensor of each role."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))
        self.half_w = nn.Parameter(torch.zeros(1, dtype=torch.float16))
        self.frozen = nn.Parameter(torch.full((1,), 0.3), requires_grad=False)
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("count", torch.tensor(10))


class MovesEverything:
    def train(self, model, client):
        model.params["w"].add_(1)
        model.params["half_w"].add_(1)
        model.params["mean"].fill_(4 * client.index)
        model.params["count"].fill_(10 + client.index)
        model.num_samples = 100_000  # which no float16 sum could hold
        return model


def sent(run):
    return [(event["time"], event["client"]) for event in events(run.path, "task_sent")]


def times(run):
    return [line["time"] for line in run.history]
