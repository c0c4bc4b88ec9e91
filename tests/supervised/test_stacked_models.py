"""Every kind of model either gives the ordinary loop's result when stacked, or says why it is not stacked."""

import gc
import itertools
import random
import time
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from supervised_kit import Federation, assert_same, assert_stacks, labelled, pair, tokens
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedctl
from fedctl import Component
from fedctl_plugins.supervised.losses import BinaryCrossEntropy, CrossEntropy
from support import digits_job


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


def cnn(*middle):
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *middle, nn.Flatten(), nn.LazyLinear(4))


def residual(self, x):
    x = self.a(x)
    out = self.norm(self.b(F.relu(x)))
    out += x
    return self.c(F.adaptive_avg_pool2d(F.relu(out, inplace=True), 1).flatten(1))


def tied():
    net = Net(lambda self, x: self.b(self.a(x).mean(1)), a=nn.Embedding(20, 8), b=nn.Linear(8, 20))
    net.b.weight = net.a.weight
    return net


def bag(words, **options):
    return Net(lambda self, x: self.b(self.a(x).mean(1)), a=nn.Embedding(words, 8, **options), b=nn.Linear(8, 4))


def adapter():
    base, up = nn.Linear(6, 4).requires_grad_(False), nn.Linear(2, 4, bias=False)
    nn.init.zeros_(up.weight)
    return Net(lambda self, x: self.base(x) + self.up(self.down(x)), base=base, down=nn.Linear(6, 2), up=up)


def transformer(dropout, mask=lambda x: {}):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, activation="gelu", batch_first=True)
    layers = {"a": nn.Embedding(20, 8, padding_idx=0), "b": layer, "c": nn.Linear(8, 4)}
    return Net(lambda self, x: self.c(self.b(self.a(x), **mask(x)).mean(1)), **layers)


def recurrent(kind):
    return Net(lambda self, x: self.b(self.a(x)[0][:, -1]), a=kind(6, 5, batch_first=True), b=nn.Linear(5, 4))


def written_in_slices(self, x):
    out = torch.zeros(len(x), 4)
    out[:, :2] = self.a(x)[:, 2:]
    return out


def moving_average():
    def forward(self, x):
        out = self.a(x) - self.mean
        self.mean.lerp_(out.detach().mean(0), 0.1)
        return out

    net = Net(forward)
    net.register_buffer("mean", torch.zeros(4))
    return net


VECTORS, IMAGES, SEQUENCES, TOKENS = labelled(6), labelled(2, 6, 6), labelled(3, 6), tokens()
STACKABLE = {
    "mlp": (lambda: mlp(nn.ReLU()), VECTORS),
    "float64": (lambda: mlp(nn.Tanh()).double(), labelled(6, dtype=torch.float64)),
    "dropout": (lambda: mlp(nn.Dropout(0.5), nn.PReLU(), nn.Dropout(0.2)), VECTORS),
    "noise": (lambda: Net(lambda self, x: self.a(x + torch.randn_like(x)) * torch.rand(4)), VECTORS),
    "layer norm": (lambda: mlp(nn.LayerNorm(8), nn.SiLU()), VECTORS),
    "batch norm 1d": (lambda: mlp(nn.BatchNorm1d(8, eps=0.1), nn.ReLU()), VECTORS),
    "weight norm": (lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))), VECTORS),
    "layer used twice": (lambda: mlp(*[nn.Linear(8, 8), nn.Tanh()] * 2), VECTORS),
    "unused layer": (lambda: Net(lambda self, x: self.a(x), a=nn.Linear(6, 4), b=nn.Linear(2, 2)), VECTORS),
    "custom backward": (lambda: Net(lambda self, x: Reversed.apply(self.a(x))), VECTORS),
    "written in slices": (lambda: Net(written_in_slices), VECTORS),
    "branch on batch size": (lambda: Net(lambda self, x: self.a(x) * (1 if len(x) == 4 else 3)), VECTORS),
    "own buffer": (moving_average, VECTORS),
    "frozen base": (adapter, VECTORS),
    "max pool": (lambda: cnn(nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2, groups=2, bias=False)), IMAGES),
    "average pool": (lambda: cnn(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.ConvTranspose2d(4, 2, 2, 2)), IMAGES),
    "strided": (lambda: cnn(nn.Conv2d(4, 3, (2, 3), (2, 1), (1, 2), (1, 2)), nn.MaxPool2d(3, 2, 1)), IMAGES),
    "reflected": (lambda: cnn(nn.Conv2d(4, 3, 3, 2, 1, padding_mode="reflect"), nn.Upsample(scale_factor=2)), IMAGES),
    "dropout on images": (lambda: cnn(nn.Dropout(0.3), nn.Conv2d(4, 3, 1), nn.Dropout2d(0.3)), IMAGES),
    "bilinear": (lambda: cnn(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AdaptiveMaxPool2d(4)), IMAGES),
    "heavy convolution": (lambda: cnn(nn.MaxPool2d(3), nn.Conv2d(4, 16, 3, 1, 1), nn.BatchNorm2d(16, 0.1)), IMAGES),
    "group norm": (lambda: cnn(nn.GroupNorm(2, 4), nn.ReLU(inplace=True)), IMAGES),
    "group norm first": (lambda: nn.Sequential(nn.GroupNorm(1, 2), cnn()), IMAGES),
    "instance norm": (lambda: cnn(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)), IMAGES),
    "frozen convolution": (lambda: cnn(nn.Conv2d(4, 4, 3).requires_grad_(False)), IMAGES),
    "residual": (
        lambda: Net(
            residual, a=nn.Conv2d(2, 4, 1), b=nn.Conv2d(4, 4, 3, 1, 1), norm=nn.BatchNorm2d(4), c=nn.Linear(4, 4)
        ),
        IMAGES,
    ),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 4)), SEQUENCES),
    "in place on a view": (
        lambda: nn.Sequential(mlp(nn.ReLU(inplace=True)), nn.Flatten(), nn.Linear(12, 4)),
        SEQUENCES,
    ),
    "gru": (lambda: recurrent(nn.GRU), SEQUENCES),
    "tied embedding": (tied, TOKENS),
    "large embedding": (lambda: bag(500, padding_idx=3), TOKENS),
    "embedding scaled by count": (lambda: bag(500, scale_grad_by_freq=True), TOKENS),
    "frozen embedding": (lambda: bag(20, _freeze=True), TOKENS),
    "attention": (lambda: transformer(0.0), TOKENS),
    "attention with dropout": (lambda: transformer(0.2), TOKENS),
    "masked attention": (lambda: transformer(0.0, lambda x: {"src_key_padding_mask": x > x[:, :1]}), TOKENS),
}


@pytest.mark.parametrize("kernels", ["seeded_single_thread", "as_if_large"], ids=["small", "large"])
@pytest.mark.parametrize("name", STACKABLE)
def test_stacked_model_matches_the_ordinary_loop(name, kernels, request):
    request.getfixturevalue(kernels)
    build, dataset = STACKABLE[name]
    module = build()
    module(dataset[:2][0])
    assert_stacks(module, dataset, epochs=2)


def count_steps(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return self.a(x) * (1 if self.steps < 50 else 2)


def replace_buffer(self, x):
    self.mean = self.mean + 1
    return self.a(x)


def with_attribute(net, name, value):
    setattr(net, name, value)
    return net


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
    "view of a parameter": (lambda: sharing_memory(lambda view: view), "differs from the ordinary"),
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


@pytest.mark.parametrize("word", [-1, 20])
def test_a_word_outside_the_vocabulary_is_an_error_and_reaches_no_other_members_table(word):
    x, y = (tensor.clone() for tensor in TOKENS.tensors)
    x[10, 0] = word
    results = Federation(bag(20), TensorDataset(x, y), sizes=(8, 8, 8)).train()
    assert [isinstance(result, IndexError) for result in results] == [False, True, False]


def test_gradient_hooks_on_parameters_are_not_lost():
    federation = Federation(mlp(), VECTORS, cohort=1)
    federation.module[0].weight.register_hook(torch.zeros_like)
    trainer = type(federation.trainer)()
    client = federation.client(0, federation.params)
    assert trainer.prepare_job(federation.train()[0], client, np.array([14])) == {"cohort": 1}
    assert "hooks" in client.notes[0][1]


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


def test_dropout_masks_follow_the_models_own_layout():
    net = cnn(nn.Dropout())
    net(IMAGES[:2][0])
    stacked, ordinary = pair(net.to(memory_format=torch.channels_last), IMAGES)
    assert_same(stacked.train(), ordinary.train())


def test_the_proof_does_not_load_lazy_objects():
    class Lazy(dict):
        def items(self):
            raise AssertionError

        __getattr__ = __iter__ = __len__ = items

        def __deepcopy__(self, memo):
            return self

    assert_stacks(with_attribute(mlp(), "registry", Lazy()), VECTORS)


def test_members_with_the_same_data_get_their_own_dropout_masks():
    same_rows = TensorDataset(*(tensor[:4].repeat(2, *[1] * (tensor.dim() - 1)) for tensor in VECTORS.tensors))
    first, second = Federation(mlp(nn.Dropout()), same_rows, sizes=(4, 4), shuffle=False).train()
    assert first.params != second.params


def test_auto_leaves_a_large_model_to_the_ordinary_loop():
    federation = Federation(
        nn.Sequential(nn.Conv2d(1, 64, 3), nn.Flatten(), nn.Tanh()), labelled(1, 192, 192, count=4), (4,)
    )
    assert federation.resolved == {"cohort": 1} and "would not be faster" in federation.fallbacks[0]


class Records(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(VECTORS)

    def __getitem__(self, index):
        return self.make(*VECTORS[index])


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = mlp(nn.Dropout(0.1))

    def forward(self, features, scale, labels=None):
        logits = self.a(features * scale[:, None])
        return {"loss": 2 * F.cross_entropy(logits, labels), "logits": logits}


def test_dict_batches_and_a_models_own_loss():
    assert_stacks(OwnLoss(), Records(lambda x, y: {"features": x, "label": int(y), "scale": x[0], "unused": 1}))


def test_an_input_that_is_a_named_tuple():
    inputs = namedtuple("inputs", "features scale")
    assert_stacks(Net(lambda self, x: self.a(x.features * x.scale)), Records(lambda x, y: (inputs(x, x[:1]), y)))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Tanh()])
def test_random_augmentation_draws_from_each_clients_own_generators(layer):
    augmented = Records(lambda x, y: (x * random.random() + torch.randn(6) + np.random.rand(), y))
    assert_stacks(mlp(layer), augmented, epochs=3)


def test_examples_of_another_shape_get_the_ordinary_loop():
    ragged = [(torch.ones(2 if index < 14 else 3, 6) * index / 40, index % 4) for index in range(45)]
    stacked, ordinary = pair(Net(lambda self, x: self.a(x).mean(1)), ragged, sizes=(14, 10))
    assert_same(stacked.train(), ordinary.train())
    assert "differ in shape" in stacked.fallbacks[0]


X, Y = VECTORS.tensors
LOSSES = {
    "regression": (None, X[:, :4] * 2),
    "l1": (Component(nn.L1Loss), X[:, :4] * 2),
    "huber sum": (Component(nn.HuberLoss, reduction="sum"), X[:, :4] * 2),
    "function": (Component(F.smooth_l1_loss, beta=0.5), X[:, :4] * 2),
    "multi-label": (Component(BinaryCrossEntropy, pos_weight=[1, 2, 3, 4]), (X[:, :4] > 0).long()),
    "smoothed": (Component(nn.CrossEntropyLoss, label_smoothing=0.2), Y),
    "weighted": (Component(nn.CrossEntropyLoss, weight=torch.tensor([1.0, 2, 3, 4]), reduction="sum"), Y),
    "weighted mean": (Component(CrossEntropy, weight=[1, 2, 3, 4]), Y),
    "ignored": (None, torch.where(torch.arange(120) % 14 == 3, -100, Y)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_stacked_loss_matches_the_ordinary_loop(name):
    loss, targets = LOSSES[name]
    assert_stacks(mlp(nn.Tanh()), TensorDataset(X, targets), loss=loss)


def test_autocast():
    assert_stacks(mlp(nn.Tanh()), VECTORS, tolerance=1e-2, autocast=True)
    exact, rounded = (Federation(nn.Linear(6, 4), VECTORS, autocast=flag) for flag in (False, True))
    rounded.params = exact.params
    assert exact.train()[0].params != rounded.train()[0].params


def test_a_collection_during_the_proof_does_not_change_the_bits():
    expected, thresholds = fedctl.run(digits_job()).model.params, gc.get_threshold()
    gc.callbacks.append(lambda phase, info: time.perf_counter())
    gc.set_threshold(10, 10**6, 10**6)
    try:
        assert fedctl.run(digits_job()).model.params == expected
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
