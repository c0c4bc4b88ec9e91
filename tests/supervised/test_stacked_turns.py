"""The trainer's options, and the mix of members in a cohort, change nothing about a client's turn."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from supervised_kit import Federation, assert_same, assert_stacks, labelled, pair
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW, RMSprop
from torch.utils.data import TensorDataset

from fedctl import Component, FLModel
from fedctl_plugins.supervised.schedules import Exponential

VECTORS, IMAGES = labelled(6, count=700), labelled(1, 6, 6)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def cnn():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(0.2), nn.Flatten(), nn.Linear(48, 4))


OPTIMIZERS = {
    "weight decay": Component(SGD, lr=0.1, weight_decay=0.1),
    "momentum": Component(SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "nesterov": Component(SGD, lr=0.05, momentum=0.9, nesterov=True),
    "dampening": Component(SGD, lr=0.05, momentum=0.9, dampening=0.5),
    "adam": Component(Adam, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1),
    "adamw": Component(AdamW, lr=0.01),
    "amsgrad": Component(Adam, lr=0.01, amsgrad=True),
    "rmsprop": Component(RMSprop, momentum=0.5),
    "adagrad": Component(Adagrad, lr_decay=0.1),
}
ADJUSTMENTS = [{}, {"proximal_mu": 0.5}, {"clip_grad_norm": 0.3, "proximal_mu": 0.5}]


@pytest.mark.parametrize("adjustments", ADJUSTMENTS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_torchs_own_over_two_turns(name, adjustments):
    options = {"optimizer": OPTIMIZERS[name], "schedule": Component(Exponential, gamma=0.5), **adjustments}
    stacked, ordinary = pair(mlp(), VECTORS, sizes=(10, 8, 6), epochs=2, **options)
    for current_round in range(2):
        assert_same(stacked.train(current_round=current_round), ordinary.train(current_round=current_round))
    assert not stacked.fallbacks


def test_steps_run_on_into_further_passes():
    assert_stacks(mlp(), VECTORS, steps=7)


def test_more_members_than_the_stack_is_wide():
    assert_stacks(mlp(), VECTORS, sizes=[8, 12, 5] * 5, cohort=15)


def test_many_sizes_of_short_batch():
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, eps=0.1), nn.Dropout(), nn.Linear(8, 4))
    assert_stacks(module, VECTORS, sizes=range(23, 41), batch_size=21, cohort=18, optimizer=OPTIMIZERS["momentum"])


def test_auto_does_not_stack_full_batches_of_unequal_shards():
    assert Federation(mlp(), VECTORS, sizes=range(10, 30), batch_size=1000).resolved == {"cohort": 1}
    assert_stacks(mlp(), VECTORS, sizes=[20] * 4, batch_size=1000)


def test_lbfgs_trains_in_the_ordinary_loop():
    federation = Federation(mlp(), VECTORS, optimizer=Component(LBFGS, max_iter=5), batch_size=14)
    before = federation.evaluate().metrics["test_loss"]
    result = federation.train()[0]
    federation.params = result.params
    assert "no stacked form" in federation.fallbacks[0]
    assert federation.evaluate().metrics["test_loss"] < before == pytest.approx(result.metrics["train_loss"])


def test_members_start_from_their_own_weights_rounds_and_overrides():
    def tasks(params):
        metas = [{}, {"trainer": {"steps": 5, "batch_size": 6}}, {"trainer": {"optimizer": {"lr": 0.2}}}, {}]
        return [FLModel(params=params * (1 - i / 10), current_round=i % 3, meta=meta) for i, meta in enumerate(metas)]

    stacked, ordinary = pair(cnn(), IMAGES, schedule=Component(Exponential, gamma=0.5), proximal_mu=0.1)
    assert_same(stacked.train(tasks(stacked.params)), ordinary.train(tasks(ordinary.params)))
    assert not stacked.fallbacks


def test_frozen_parameters_come_from_each_task():
    module = mlp()
    module[0].requires_grad_(False)
    stacked, ordinary = pair(module, VECTORS)
    other = stacked.params.like({name: tensor / 2 for name, tensor in stacked.params.read().items()})
    for bases in ([other] * 4, [stacked.params] * 4, [other, stacked.params] * 2):
        assert not stacked.fallbacks
        tasks = [FLModel(params=base) for base in bases]
        assert_same(stacked.train(tasks), ordinary.train(tasks))


@pytest.mark.parametrize("kernels", ["seeded_single_thread", "as_if_large"], ids=["small", "large"])
def test_bits_depend_neither_on_other_members_weights_nor_on_earlier_cohorts(kernels, request):
    request.getfixturevalue(kernels)
    module, options = cnn(), {"optimizer": OPTIMIZERS["adam"], "clip_grad_norm": 1.0}
    fresh, used = Federation(module, IMAGES, **options), Federation(module, IMAGES, **options)
    used.train(members=[3, 1], meta={"trainer": {"batch_size": 9}})
    used.turns = 0
    tasks = [FLModel(params=used.params * (1 if index == 2 else float("nan"))) for index in range(4)]
    assert_same([used.train(tasks)[2]], [fresh.train()[2]], tolerance=0)
    assert not used.fallbacks


def test_local_keys_stay_with_their_client():
    stacked, ordinary = pair(cnn(), IMAGES, local_keys=("1.*",))
    for members in ([0, 1, 2], [3, 0], [2, 1, 0]):
        results = stacked.train(members=members)
        assert_same(results, ordinary.train(members=members))
    assert not stacked.fallbacks
    assert torch.equal(results[0].params.read()["1.weight"], torch.ones(3))
    own = [stacked.client(index, stacked.params).state["local_tensors"] for index in range(4)]
    assert [int(tensors["1.num_batches_tracked"]) for tensors in own] == [12, 6, 8, 2]
    assert stacked.evaluate().metrics == pytest.approx(ordinary.evaluate().metrics, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"optimizer": OPTIMIZERS["momentum"], "clip_grad_norm": 0.5}])
def test_scaffold_matches_the_ordinary_loop(options):
    stacked, ordinary = pair(cnn(), IMAGES, **options)
    for scale in (0.1, -0.2):
        results, references = (f.train(extras={"control": f.params * scale}) for f in (stacked, ordinary))
        assert_same(results, references)
        for result, reference in zip(results, references, strict=True):
            deltas = (outcome.extras["control_delta"].weight_flats() for outcome in (result, reference))
            torch.testing.assert_close(*deltas, atol=1e-4, rtol=1e-4)
    assert not stacked.fallbacks


def test_one_members_failure_is_its_own():
    x, y = (tensor.clone() for tensor in VECTORS.tensors)
    y[20] = 99
    stacked, ordinary = pair(mlp(), TensorDataset(x, y))
    results, references = stacked.train(), ordinary.train()
    assert "scores 4 classes" in str(results.pop(1)) and isinstance(references.pop(1), IndexError)
    assert_same(results, references)


def test_an_invalid_optimizer_option_is_an_error_when_stacked_too():
    [result] = Federation(mlp(), VECTORS).train(members=[0], meta={"trainer": {"optimizer": {"lr": -1.0}}})
    assert isinstance(result, ValueError) and "learning rate" in str(result)


def test_a_common_job_imports_neither_dynamo_nor_sympy():
    script = (
        "import sys, test_stacked_turns as t\n"
        "federation = t.Federation(t.cnn(), t.IMAGES, optimizer=t.OPTIMIZERS['adam'])\n"
        "federation.train(), federation.evaluate()\n"
        "assert not federation.fallbacks and not {'torch._dynamo', 'sympy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
