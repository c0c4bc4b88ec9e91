"""Every workflow and each of its parts, set up so that one round of it has a result that can be worked out."""

import pytest
import torch
from torch import nn

import fedctl
from fedctl import FLModel
from support import job

ALL_AT_ONCE = {"type": "fedbuff", "time_budget": 100, "broadcast_manner": "after_aggregating"}
FAINT_NOISE = {"type": "gaussian", "clip_norm": 1e3, "noise_multiplier": 1e-9, "seed": 0}

# In their first round, these give the mean of the models of two clients of one size.
AVERAGING = {
    "fedavg": {"workflow": {"type": "fedavg"}},
    "median": {"workflow": {"type": "fedavg", "aggregator": "median"}},
    "trimmed_mean": {"workflow": {"type": "fedavg", "aggregator": "trimmed_mean"}},
    "krum": {"workflow": {"type": "fedavg", "aggregator": {"type": "krum", "select": 2}}},
    "discounted": {"workflow": {"type": "fedavg", "aggregator": fedctl.DiscountedMean}},
    "momentum": {"workflow": {"type": "fedavg", "server_optimizer": "momentum"}},
    "bf16": {"workflow": {"type": "fedavg"}, "filters": [{"type": "quantize", "dtype": "bf16"}]},
    "top_k": {"workflow": ALL_AT_ONCE, "filters": [{"type": "top_k", "fraction": 1}, "quantize"]},
    "fedbuff": {"workflow": {"type": "fedbuff", "broadcast_manner": "after_aggregating"}},
    "time_budget": {"workflow": ALL_AT_ONCE},
    "fedcrdt": {"workflow": {"type": "fedcrdt", "alpha": 1, "round_end_fraction": 1}},
    "scaffold": {"workflow": {"type": "scaffold"}},
    "cross_site": {"workflow": {"type": "cross_site"}},
}
VARIANTS = AVERAGING | {
    "cyclic": {"workflow": {"type": "cyclic"}},
    "fedasync": {"workflow": {"type": "fedasync"}},
    "gossip": {"workflow": {"type": "gossip"}},
    "push_sum": {"workflow": {"type": "gossip", "mixing": "push_sum", "sync_freq": 2}},
    "adam": {"workflow": {"type": "fedavg", "server_optimizer": "adam"}},
    "yogi": {"workflow": {**ALL_AT_ONCE, "server_optimizer": "yogi"}},
    "privacy": {"workflow": {"type": "fedavg", "privacy": FAINT_NOISE}},
}
WORKFLOWS = ["cyclic", "fedavg", "fedasync", "fedbuff", "fedcrdt", "gossip", "scaffold", "cross_site"]

each_variant = pytest.mark.parametrize("name", VARIANTS)
each_workflow = pytest.mark.parametrize("name", WORKFLOWS)


def answering(train):
    """A trainer that also has what scaffold and cross_site need."""

    class Trainer:
        def train(self, model, client):
            reply = train(model, client)
            if "control" in model.extras:
                reply.extras = {"control_delta": model.extras["control"].zeros_like()}
            return reply

        def evaluate(self, model, client):
            return FLModel(metrics={"loss": 0})

    return Trainer


def run(name, train, rounds=1, clients=2, options=None, plugins=(), **sections):
    """``name`` is a variant's, or a workflow section."""
    variant = VARIANTS[name] if isinstance(name, str) else {"workflow": name}
    clients = {"count": clients} if isinstance(clients, int) else clients
    everyone = {"num_clients": clients["count"]} if variant["workflow"]["type"] == "cyclic" else {}
    workflow = {**variant["workflow"], "num_rounds": rounds, **everyone, **(options or {})}
    spec = job(**{**variant, "workflow": workflow}, clients=clients, trainer=answering(train), **sections)
    return fedctl.run(spec, plugins=plugins)


def weight(result):
    return result.model.params["w"].item()


class Everything(nn.Module):
    """A tensor of each role and dtype. The counter starts where float64 can no longer count."""

    START = 2**53

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.linspace(0.1, 0.7, 10_000), requires_grad=False)
        self.w = self.tied = nn.Parameter(torch.zeros(1))
        self.f16 = nn.Parameter(torch.zeros(2, 1, dtype=torch.float16))
        self.bf16 = nn.Parameter(torch.zeros((), dtype=torch.bfloat16))
        self.nothing = nn.Parameter(torch.zeros(0, 3, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("count", torch.tensor(self.START))
        self.register_buffer("mask", torch.tensor([False, False, True]))
