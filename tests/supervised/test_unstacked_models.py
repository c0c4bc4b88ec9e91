"""A model that cannot be stacked gets the ordinary loop's very result, and the log says why."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from supervised_kit import Federation, assert_same, labelled, pair
from supervised_models import TOKENS, VECTORS, Net, Reversed, mlp, recurrent, with_attribute
from torch import nn


def count_steps(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return self.a(x) * (1 if self.steps < 50 else 2)


def replace_buffer(self, x):
    self.mean = self.mean + 1
    return self.a(x)


def with_buffer(net, persistent):
    net.register_buffer("mean", torch.zeros(4), persistent=persistent)
    return net


def clamp_weights(self, x):
    self.a.weight.data.clamp_(-0.1, 0.1)
    return self.a(x)


def rebind_weights(self, x):
    self.a.weight.data = self.a.weight.data.clamp(-9, 9)
    return self.a(x)


class Clocked(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if time.time() > 0 else 2)


def counting_closure():
    calls = 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        return self.a(x)

    return Net(forward)


def sharing_memory(wrap):
    net = Net(lambda self, x: self.b(self.a(x) @ self.back), a=nn.Linear(6, 3), b=nn.Linear(6, 4))
    return with_attribute(net, "back", wrap(net.a.weight.detach()))


def backward_inside(self, x):
    self.zero_grad()
    self.a(x).square().mean().backward()
    return self.a(x)


def forked_noise(self, x):
    with torch.random.fork_rng():
        return F.dropout(self.a(x))


class RarelyClipped(Reversed):
    @staticmethod
    def backward(ctx, grad):
        return grad / max(1, grad.numpy().max() / 99)


CALLS = []
TICKS = itertools.count()
UNSTACKABLE = {
    "branch on a value": (lambda: Net(lambda self, x: self.a(x) * (2 if x.sum() > 99 else 1)), "tensor values"),
    "branch through a list": (lambda: Net(lambda self, x: self.a(x) * (1 + (x.tolist()[0][0] > 99))), "tensor values"),
    "branch through NumPy": (lambda: Net(lambda self, x: self.a(x) * (1 + int(x.numpy().max() > 99))), "tensor values"),
    "boolean mask": (lambda: Net(lambda self, x: self.a(x) + x[x > 0].sum()), "tensor values"),
    "cumulative batch norm": (lambda: mlp(nn.BatchNorm1d(8, momentum=None)), "tensor values"),
    "random": (lambda: Net(lambda self, x: self.a(x) * (2 if random.random() < 1e-9 else 1)), "Python's random"),
    "numpy random": (lambda: Net(lambda self, x: self.a(x) * (1 + (np.random.rand() < 1e-9))), "NumPy's random"),
    "own generator": (
        lambda: with_attribute(
            Net(lambda s, x: s.a(x) * (1 + (s.rng.random() < 1e-9))), "rng", np.random.default_rng(0)
        ),
        "model.rng",
    ),
    "clock": (lambda: Clocked(6, 4), "calls time()"),
    "entropy": (lambda: Net(lambda self, x: self.a(x) * (1 + (np.random.default_rng().random() < 1e-9))), "urandom"),
    "closure": (counting_closure, "calls"),
    "counter": (lambda: Net(count_steps), "model.steps"),
    "global list": (lambda: Net(lambda self, x: CALLS.append(1) or self.a(x)), "CALLS"),
    "global counter": (lambda: Net(lambda self, x: self.a(x) * (1 + (next(TICKS) > 1e9))), "TICKS"),
    "replaced buffer": (lambda: with_buffer(Net(replace_buffer), True), "mean"),
    "hidden buffer": (lambda: with_buffer(Net(lambda s, x: s.a(x) + 0 * s.mean.add_(1)), False), "not in its state"),
    "clamped weights": (lambda: Net(clamp_weights), "changes its parameters"),
    "rebound weights": (lambda: Net(rebind_weights), ".data"),
    "reseeding": (lambda: Net(lambda s, x: torch.manual_seed(5) and F.dropout(s.a(x))), "differs from the ordinary"),
    "forked generator": (lambda: Net(forked_noise), "random numbers"),
    "parameters in one memory": (lambda: sharing_memory(nn.Parameter), "share their memory"),
    "view of a parameter": (lambda: sharing_memory(lambda view: view), "keeps a view"),
    "backward inside": (lambda: Net(backward_inside), ".grad"),
    "branch in backward": (lambda: Net(lambda self, x: RarelyClipped.apply(self.a(x))), "tensor values"),
    "tensor from a list": (lambda: Net(lambda s, x: s.a(x) + torch.tensor([x.max().clamp(min=99)])), "tensor values"),
    "legacy tensor": (lambda: Net(lambda s, x: s.a(x) + torch.Tensor([x.max().clamp(min=99)])), "tensor values"),
    "index from a list": (lambda: Net(lambda s, x: s.a(x) * x[:, [(x.max() > 99).long()]]), "tensor values"),
    "assertion": (lambda: Net(lambda self, x: torch._assert_async(x.max() < 99) or self.a(x)), "tensor values"),
    "lstm": (lambda: nn.Sequential(nn.Unflatten(1, (1, 6)), recurrent(nn.LSTM)), "recurrent"),
}


@pytest.mark.parametrize("name", UNSTACKABLE)
def test_unstackable_model_gets_the_ordinary_loop_and_a_reason(name):
    build, why = UNSTACKABLE[name]
    asked, ordinary = pair(build, VECTORS, cohort=4)
    assert asked.resolved == {"cohort": 1}
    assert why in asked.fallbacks[0]
    assert_same(asked.train(), ordinary.train(), tolerance=0)


def test_sparse_gradients_train_in_the_ordinary_loop():
    sparse, dense = (Net(lambda self, x: self.a(x).sum(1), a=nn.Embedding(20, 4, sparse=s)) for s in (True, False))
    sparse.load_state_dict(dense.state_dict())
    federation = Federation(sparse, TOKENS)
    assert_same(federation.train(), Federation(dense, TOKENS).train())
    assert "sparse" in federation.fallbacks[0]


def test_gradient_hooks_on_parameters_are_not_lost():
    def hooked():
        net = mlp()
        net[0].weight.register_hook(torch.zeros_like)
        return net

    federation = Federation(hooked, VECTORS)
    assert "hooks" in federation.fallbacks[0]
    for result in federation.train():
        assert torch.equal(result.params["0.weight"], federation.params["0.weight"])


def test_a_fault_that_shows_only_in_short_batches_falls_back_for_that_cohort():
    net = Net(lambda self, x: self.a(x) * (1 if len(x) == 4 else float(x.abs().mean())))
    stacked, ordinary = pair(net, VECTORS)
    assert_same(stacked.train(), ordinary.train(), tolerance=0)
    assert stacked.resolved["cohort"] > 1 and "tensor values" in stacked.fallbacks[0]


def test_a_refused_shape_stays_refused_once_the_model_has_cached_it():
    def forward(self, x):
        return self.a(x) + self.zeros.setdefault(len(x), torch.zeros(len(x), 4))

    net = with_attribute(Net(forward), "zeros", {4: torch.zeros(4, 4)})
    stacked, ordinary = pair(net, VECTORS, sizes=(14, 14, 14))
    for members in ([0, 1], [0, 1, 2]):
        assert_same(stacked.train(members=members), ordinary.train(members=members), tolerance=0)


def test_auto_leaves_a_large_model_to_the_ordinary_loop():
    federation = Federation(
        nn.Sequential(nn.Conv2d(1, 64, 3), nn.Flatten(), nn.Tanh()), labelled(1, 192, 192, count=4), (4,)
    )
    assert federation.resolved == {"cohort": 1} and "would not be faster" in federation.fallbacks[0]
