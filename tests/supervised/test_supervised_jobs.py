"""The trainer's registered names and resolved options, through whole jobs."""

import json

import pytest
import torch

import fedctl
from fedctl_plugins.supervised.trainer import Supervised

JOB = {
    "workflow": {"type": "fedavg", "num_rounds": 3},
    "clients": {"count": 6},
    "model": {"type": "mlp", "sizes": [64, 16, 10]},
    "data": {"type": "digits", "partition": {"type": "dirichlet", "alpha": 0.5}},
    "trainer": {
        "type": "supervised",
        "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5},
        "loss": {"type": "cross_entropy", "weight": [1] * 9 + [2]},
        "schedule": "cosine",
        "proximal_mu": 0.01,
    },
    "executor": {"type": "local", "workers": 0},
}


def test_a_stacked_job_matches_the_ordinary_loop_and_repeats_from_its_record(tmp_path):
    stacked = fedctl.run(JOB, output=tmp_path / "stacked")
    ordinary = fedctl.run(JOB, output=tmp_path / "ordinary", set={"trainer.cohort": 1})
    torch.testing.assert_close(stacked.model.params.read(), ordinary.model.params.read())
    assert stacked.history[-1]["metrics"] == pytest.approx(ordinary.history[-1]["metrics"], abs=1e-5)

    record = stacked.path / "job.json"
    assert json.loads(record.read_text())["trainer"]["cohort"] > 1
    again = fedctl.run(record, output=tmp_path / "again", set={"executor.workers": 2})
    assert again.model.params == stacked.model.params


@pytest.mark.parametrize(
    ("model", "advice"),
    [({"type": "mlp", "sizes": [30, 10]}, "30, but an example has 64 values"), ("lenet", "image_size")],
)
def test_examples_that_do_not_fit_a_built_in_model_name_its_option(model, advice):
    with pytest.raises(fedctl.SpecError, match=advice):
        fedctl.run({**JOB, "model": model})


class Halved(Supervised):
    def train(self, model, client):
        return fedctl.FLModel(params=super().train(model, client).params * 0.5)


def test_a_subclass_keeps_its_own_train():
    auto, ordinary = (
        fedctl.run({**JOB, "trainer": fedctl.Component(Halved, cohort=cohort)}).model.params for cohort in ("auto", 1)
    )
    assert auto == ordinary


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": {"type": "adamw", "lr": 0.01, "betas": [0.8, 0.9]}, "loss": "nll"},
        {"optimizer": "adagrad", "schedule": {"type": "step", "milestones": [2]}, "local_keys": ["*.bias"]},
    ],
)
def test_named_components_train(tmp_path, options):
    result = fedctl.run({**JOB, "trainer": {"type": "supervised", **options}}, output=tmp_path / "run")
    losses = [line["metrics"]["train_loss"] for line in result.history]
    assert losses[-1] < losses[0]
