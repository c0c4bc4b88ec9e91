"""Small models and datasets for the tests of stacking."""

import torch
from supervised_kit import labelled, tokens
from torch import nn

VECTORS, IMAGES, SEQUENCES, TOKENS = labelled(6), labelled(2, 6, 6), labelled(3, 6), tokens()


class Net(nn.Module):
    """A module from a forward function and named layers."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in (layers or {"a": nn.Linear(6, 4)}).items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 4))


def recurrent(kind):
    return Net(lambda self, x: self.b(self.a(x)[0][:, -1]), a=kind(6, 5, batch_first=True), b=nn.Linear(5, 4))


def with_attribute(net, name, value):
    setattr(net, name, value)
    return net
