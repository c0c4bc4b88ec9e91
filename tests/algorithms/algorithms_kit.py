"""Models, trainers and an interruption for the tests of this folder."""

import pytest
import torch
from torch import nn

import fedctl
from fedctl import FLModel
from support import Saved, Tensors, job, timeless, trainer


class Mixed(nn.Module):
    """One tensor of each role."""

    def __init__(self, dtype="float32"):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2, dtype=getattr(torch, dtype)))
        self.tied = self.w
        self.frozen = nn.Parameter(torch.full((2,), 7.0), requires_grad=False)
        self.register_buffer("statistic", torch.zeros(1))
        self.register_buffer("count", torch.tensor(0))


def add_number(model, client):
    """Client k, counted from 1, adds k to all that it may change."""
    for name in ("w", "statistic", "count"):
        model.params[name].add_(client.index + 1)
    return FLModel(params=model.params, num_samples=1)


def mixed_job(workflow, clients=3, dtype="float32", **sections):
    model = {"type": Mixed, "dtype": dtype}
    return job(workflow=workflow, clients={"count": clients}, model=model, trainer=trainer(add_number), **sections)


def replay(case, **options):
    """The models that fedavg saves when its clients answer as in one of Flower's recordings."""
    rounds = case["rounds"]

    def train(model, client):
        result = rounds[model.current_round]["results"][client.index]
        return FLModel(params=result["params"], num_samples=result["num_examples"])

    spec = job(
        workflow={"type": "fedavg", "num_rounds": len(rounds), **options},
        clients={"count": len(rounds[0]["results"])},
        model={"type": Tensors, **case["initial"]},
        trainer=trainer(train),
    )
    fedctl.run(spec, plugins=[saved := Saved()])
    return saved.models


class CrashAt:
    """Fails the job once a round's model has been published, and before that round is checkpointed."""

    def __init__(self, round_):
        self.round = round_

    @fedctl.hookimpl
    def save_model(self, controller):
        if controller.current_round == self.round:
            raise RuntimeError("crash")


def crash(spec, output, round_):
    with pytest.raises(fedctl.JobError, match="crash"):
        fedctl.run({**spec, "checkpoint": {"every_seconds": 0}}, output, plugins=[CrashAt(round_)])


def assert_resumes_exactly(spec, round_=2):
    whole = fedctl.run(spec)
    crash(spec, "broken", round_)
    resumed = fedctl.resume("broken", plugins=[saved := Saved()])
    assert resumed.model.params == whole.model.params
    assert timeless(resumed.history) == timeless(whole.history)
    return whole, saved.models


def problems(spec):
    with pytest.raises(fedctl.SpecError) as refusal:
        fedctl.run(spec)
    return dict(refusal.value.errors)
