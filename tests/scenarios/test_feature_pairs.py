"""Every pair of features keeps three promises: stacking changes nothing, a resume changes nothing, and scores are true.

A feature is a set of changes to one small job in float64. Two that change the same key are alternatives, and no pair.
"""

import contextlib
import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset, default_collate

import fedctl
from fedctl.data import FederatedData
from support import events, timeless

ROUNDS, CLIENTS = 3, 4
X = torch.randn(110, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = X[:, :3].argmax(1)


class Net(nn.Module):
    def __init__(self, middle: str = "tanh"):
        super().__init__()
        layers = {"tanh": nn.Tanh(), "dropout": nn.Dropout(0.2), "batch_norm": nn.BatchNorm1d(5)}
        self.body, self.middle, self.head = nn.Linear(4, 5), layers[middle], nn.Linear(5, 3)
        self.double()

    def forward(self, x):
        return self.head(self.middle(self.body(x)))


class Anchored(Net):
    """Reads, in training, the weights that it had when `train` was called."""

    def train(self, mode=True):
        self.anchor = self.head.bias.detach().clone()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (self.anchor if self.training else 0)


class Jittered(Dataset):
    """Augments from a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 80

    def __getitem__(self, row):
        return X[row] + 0.1 * self.rng.random(), Y[row]


def examples(augments: bool = False):
    return Jittered() if augments else TensorDataset(X[:80], Y[:80]), TensorDataset(X[80:], Y[80:])


class Rescales:
    @fedctl.hookimpl(wrapper=True)
    def send_model_and_wait(self):
        results = yield
        for result in results:
            result.num_samples *= 1 + (result.client == "site-1")
        return results


class SavesEachClientsModel:
    @fedctl.hookimpl
    def save_model(self, controller, model, name):
        for client in controller.clients if name is None else ():
            controller.save_model(fedctl.FLModel(params=model.params, client=client.name), f"own {client}")


BASE = {
    "workflow": {"type": "fedavg"},
    "clients": {"count": CLIENTS},
    "model": {"type": Net},
    "data": {"type": examples},
    "trainer": {"type": "supervised", "batch_size": 8, "cohort": 4, "optimizer": {"type": "sgd", "lr": 0.2}},
    "executor": {"type": "local", "workers": 0},
}
FEATURES = {
    "scaffold": {"workflow": "scaffold"},
    "fedbuff": {"workflow": "fedbuff"},
    "gossip": {"workflow": "gossip"},
    "server_adam": {"workflow": {"type": "fedavg", "server_optimizer": "adam"}},
    "top_k": {"filters": [{"type": "top_k", "fraction": 0.3}]},
    "local_keys": {"trainer.local_keys": ["head.*"]},
    "fedprox": {"trainer.proximal_mu": 0.5},
    "class_weights": {"trainer.loss": {"type": "cross_entropy", "weight": [1, 4, 0.5]}},
    "ignore_index": {"trainer.loss": {"type": "cross_entropy", "ignore_index": 0}},
    "holdout": {"data.holdout": 0.25},
    "skew": {"data.partition": {"type": "quantity", "alpha": 2, "min_size": 8}},
    "own_generator": {"data.augments": True},
    "dropout": {"model.middle": "dropout"},
    "batch_norm": {"model.middle": "batch_norm"},
    "train_override": {"model": {"type": Anchored}},
    "own_epochs": {"clients.config": {"site-2": {"trainer": {"epochs": 2}}}},
    "device_clock": {"clients.reply_delay": {"type": "device", "sigma": 0.5}},
    "hook": {"plugins": [{"type": Rescales}]},
}
PAIRS = [
    pair for pair in itertools.combinations(FEATURES, 2) if not FEATURES[pair[0]].keys() & FEATURES[pair[1]].keys()
]


def plain_scores(settings, result):
    """The last round's test metrics, from one pass of plain PyTorch over each model's whole test data."""
    with contextlib.closing(fedctl.make_plan(BASE, settings)) as plan:
        data, module = FederatedData(plan.workload), plan.workload.model.build()
    loss = {key: value for key, value in settings.get("trainer.loss", {}).items() if key != "type"}
    weight = torch.tensor(loss.get("weight", [1, 1, 1]), dtype=torch.float64)
    trained = {event["client"] for event in events(result.path, "result_received")}
    totals = torch.zeros(4, dtype=torch.float64)
    for index, name in enumerate(plan.workload.names):
        train, test = data.of(index)
        if test is None and name not in trained:
            continue
        module.load_state_dict(safetensors.torch.load_file(result.path / "models" / f"own {name}.safetensors"))
        inputs, labels = default_collate([(test or data.test)[row] for row in range(len(test or data.test))])
        counted = labels != loss.get("ignore_index", -1)
        scores, labels = module.eval()(inputs)[counted].detach(), labels[counted]
        summed = F.cross_entropy(scores, labels, weight, reduction="sum")
        sums = torch.tensor([summed, weight[labels].sum(), (scores.argmax(1) == labels).sum(), len(labels)])
        totals += sums if test else len(train) * sums
    return {"test_loss": (totals[0] / totals[1]).item(), "test_accuracy": (totals[2] / totals[3]).item()}


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_pair_of_features(pair):
    changes = {**FEATURES[pair[0]], **FEATURES[pair[1]]}
    settings = {path: changes[path] for path in sorted(changes, key=len)} | {"workflow.num_rounds": ROUNDS}
    whole = fedctl.run(BASE, "whole", settings, [SavesEachClientsModel()])

    alone = fedctl.run(BASE, "alone", {**settings, "trainer.cohort": 1})
    torch.testing.assert_close(dict(whole.model.params), dict(alone.model.params), rtol=1e-8, atol=1e-9)
    assert whole.metrics == pytest.approx(alone.metrics, rel=1e-8)

    fedctl.run(BASE, "halted", {**settings, "workflow.num_rounds": 1})
    resumed = fedctl.resume("halted", {"workflow.num_rounds": ROUNDS})
    assert resumed.model.params == whole.model.params
    assert timeless(resumed.history) == timeless(whole.history)

    if {"holdout", "own_generator"} != set(pair):  # whose held-out rows are augmented as they are read
        expected = plain_scores(settings, whole)
        assert {name: whole.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-9)
