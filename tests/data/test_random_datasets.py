"""A dataset that draws random numbers gives the same bits wherever, and whenever, a client reads it."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

import fedctl
from support import job, timeless, trainer

NOISY = """
import functools, random
import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

RNG = np.random.RandomState(0)

class Jitter:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self):
        return torch.rand(1, generator=self.generator).item()

class OnFirstUse:
    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random()

def closure():
    rng = random.Random(0)
    return lambda: rng.random()

DRAWS = {
    "global": lambda: lambda: torch.rand(1).item() + np.random.rand() + random.random(),
    "method": lambda: np.random.default_rng(0).random,
    "unseeded": lambda: functools.partial(np.random.default_rng().normal, 0, 1),
    "transform": Jitter,
    "first use": OnFirstUse,
    "closure": closure,
    "module": lambda: lambda: RNG.rand(),
}

class Noisy(Dataset):
    def __init__(self, kind):
        self.transforms = [DRAWS[kind]()]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index / 24, self.transforms[0]()], dtype=torch.float32), index % 2

def load(kinds: list[str], clients: int = 0):
    if clients:
        return [Noisy(kinds[0]) for _ in range(clients)]
    return ConcatDataset([Noisy(kind) for kind in kinds])
"""
KINDS = ["global", "method", "unseeded", "transform", "first use", "closure", "module"]


def noisy_job(kinds, workers=0, lr=0.1, count=3, **data):
    Path("noisy.py").write_text(NOISY)
    return job(
        workers,
        workflow={"type": "fedavg", "num_rounds": 3},
        clients={"count": count},
        model={"type": "mlp", "sizes": [2, 2]},
        data={"type": "noisy:load", "kinds": kinds, "holdout": 0.25, **data},
        trainer={"type": "supervised", "batch_size": 4, "optimizer": {"type": "sgd", "lr": lr}},
    )


def assert_same(first, second):
    assert first.model.params == second.model.params
    assert timeless(first.history) == timeless(second.history)


def test_the_number_of_workers_changes_nothing():
    assert_same(fedctl.run(noisy_job(KINDS)), fedctl.run(noisy_job(KINDS, workers=2)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("data", [{}, {"clients": 20, "count": 20}], ids=["shared", "divided"])
def test_a_resume_changes_nothing(kind, data):
    spec = noisy_job([kind], **data)
    fedctl.run(spec, "run", {"workflow.num_rounds": 1})
    assert_same(fedctl.resume("run", {"workflow.num_rounds": 3}), fedctl.run(spec))


def test_a_model_that_does_not_move_scores_equally_in_each_round():
    history = fedctl.run(noisy_job(KINDS, lr=0.0)).history
    assert len({line["metrics"]["test_loss"] for line in history}) == 1
    assert len({line["metrics"]["train_loss"] for line in history}) == 3  # training still gets new draws


@pytest.mark.parametrize("seeds", [(1, 2), (0, 2**32), (2**40, 2**40 + 1)], ids=str)
def test_each_seed_gives_numpy_and_random_a_stream_of_its_own(seeds):
    def train(model, client):
        for seed in seeds:
            client.reseed(seed)
            draws.append((np.random.rand(), random.random()))
        return model

    draws = []
    fedctl.run(job(trainer=trainer(train)))
    assert [len(set(stream)) for stream in zip(*draws, strict=True)] == [2, 2]


def test_a_small_seed_means_what_it_means_to_numpy_and_torch():
    def train(model, client):
        client.reseed(7)
        assert np.random.rand() == np.random.RandomState(7).rand()
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))
        return model

    fedctl.run(job(trainer=trainer(train)))


rng = np.random.default_rng(0)


def test_a_global_that_only_shares_an_attributes_name_is_left_alone():
    class Jittered(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([self.rng.random()]), index % 2

    before = rng.bit_generator.state
    fedctl.run(job(model={"type": "mlp", "sizes": [1, 2]}, data={"type": Jittered}, trainer="supervised"))
    assert rng.bit_generator.state == before
