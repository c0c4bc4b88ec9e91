"""Every kind of model, batch and loss gives the ordinary loop's result when stacked."""

import gc
import random
import time
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from supervised_kit import Federation, assert_same, assert_stacks, labelled, pair
from supervised_models import IMAGES, SEQUENCES, TOKENS, VECTORS, Net, Reversed, mlp, recurrent, with_attribute
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedctl
from fedctl import Component
from fedctl_plugins.supervised.losses import BinaryCrossEntropy, CrossEntropy
from support import digits_job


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


@pytest.mark.parametrize("word", [-1, 20])
def test_a_word_outside_the_vocabulary_is_an_error_and_reaches_no_other_members_table(word):
    x, y = (tensor.clone() for tensor in TOKENS.tensors)
    x[10, 0] = word
    results = Federation(bag(20), TensorDataset(x, y), sizes=(8, 8, 8)).train()
    assert [isinstance(result, IndexError) for result in results] == [False, True, False]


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
