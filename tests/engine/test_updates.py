"""What clients send back, good and bad."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedctl
from fedctl import FLModel, JobError
from support import events, job, trainer, workflow

ONE_ROUND = {"type": "fedavg", "num_rounds": 1}


def replying(values, num_samples=None):
    return trainer(
        lambda model, client: FLModel(
            params={"w": torch.tensor([values[client.index]])}, num_samples=num_samples and num_samples[client.index]
        )
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.register_buffer("mask", torch.tensor([False, False, True]))


@pytest.mark.parametrize("as_delta", [False, True])
@pytest.mark.parametrize(("name", "mean"), [("fedavg", 2), ("cyclic", 4), ("fedasync", None)])
def test_buffers_counters_and_masks(name, mean, as_delta):
    def train(model, client):
        module = client.module
        module.norm.running_mean.fill_(4 * client.index)
        module.norm.num_batches_tracked.fill_(10 + client.index)
        module.mask[0] = True
        if as_delta:
            return FLModel("DIFF", model.params.like(module.state_dict()) - model.params)
        return FLModel(params=module.state_dict())

    result = fedctl.run(job(workflow={"type": name, "num_rounds": 2}, model=Stateful, trainer=trainer(train)))
    stored, module = safetensors.torch.load_file(result.path / "model.safetensors"), Stateful()
    assert {k: (v.dtype, v.shape) for k, v in stored.items()} == {
        k: (v.dtype, v.shape) for k, v in module.state_dict().items()
    }
    module.load_state_dict(stored, strict=True)
    assert module.norm.running_mean.item() == pytest.approx(4 * 0.6 / 2**0.5 if mean is None else mean)
    assert module.norm.num_batches_tracked.item() == 11
    assert module.mask.tolist() == [True, False, True]


def adapted():
    module = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.Linear(10, 10), nn.Linear(10, 10))
    module[2].weight = module[1].weight
    return module


@pytest.mark.parametrize("workers", [0, 2])
def test_a_frozen_base_stays_and_does_not_travel(workers):
    def train(model, client):
        assert client.module[0].weight.abs().max() < 1
        with torch.no_grad():
            for parameter in client.module.parameters():
                parameter.add_(1)  # even the frozen ones
        return FLModel(params=client.module.state_dict())

    spec = job(workers, model=adapted, trainer=trainer(train))
    start = fedctl.run({**spec, "workflow": workflow(lambda self: self.save_model(self.load_model()))}).model.params
    result = fedctl.run(spec)
    module = adapted()
    module.load_state_dict(safetensors.torch.load_file(result.path / "model.safetensors"), strict=True)
    assert torch.equal(module[0].weight, start["0.weight"])
    torch.testing.assert_close(module[2].weight.detach(), start["1.weight"] + 5)
    assert {e["bytes"] for name in ("task_sent", "result_received") for e in events(result.path, name)} == {480}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (FLModel(params={}), "missing key 'w'"),
        (FLModel(params={"w": torch.zeros(1), "v": torch.zeros(1)}), "unexpected key 'v'"),
        (FLModel(params={"w": torch.zeros(2)}), r"key 'w' has shape \[2\]"),
        (FLModel(params={"w": torch.tensor([float("inf")])}), "key 'w' holds NaN or infinity"),
        (FLModel(params={"w": torch.zeros(1)}, num_samples=-1), "num_samples must be"),
        (FLModel(params={"w": torch.zeros(1)}, meta={"f": print}), r"meta\['f'\]"),
        (FLModel(params={"w": torch.zeros(1)}, num_samples=1e308), "num_samples must be"),
        (FLModel(params={"w": torch.zeros(1)}, metrics={"loss": 10**400}), "a metric is too large"),
        (FLModel(error="no GPU here"), "no GPU here"),
        (None, "returned NoneType, not an FLModel"),
    ],
)
def test_a_bad_update_is_that_clients_error(reply, reason, tmp_path):
    with pytest.raises(JobError, match=rf"site-2 failed in round 0(.|\n)*{reason}"):
        fedctl.run(job(trainer=trainer(lambda model, client: reply if client.index else model)), output="out")
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_results_are_weighted_by_their_examples():
    result = fedctl.run(job(workflow=ONE_ROUND, trainer=replying([0.0, 32.0], [1, 31])))
    assert result.model.params["w"].item() == 31


def test_the_weight_defaults_to_the_clients_data():
    def data():
        return [TensorDataset(torch.zeros(size)) for size in (1, 31, 0)]

    spec = job(workflow=ONE_ROUND, clients={"count": 3}, data=data, trainer=replying([0.0, 32.0, 1000.0]))
    assert fedctl.run(spec).model.params["w"].item() == 31


@pytest.mark.parametrize("name", ["fedavg", "cyclic", "fedasync"])
def test_a_job_in_which_nobody_has_data_fails(name):
    with pytest.raises(JobError, match="had no data"):
        fedctl.run(job(workflow=name, trainer=replying([1.0, 1.0], [0, 0])))
    with pytest.raises(JobError, match="no client has any training data"):
        fedctl.run(job(workflow=name, data=lambda: TensorDataset(torch.zeros(0))))


def test_nan_is_refused_or_skipped():
    spec = job(workflow=ONE_ROUND, clients={"count": 3}, trainer=replying([1.0, 3.0, float("nan")]))
    with pytest.raises(JobError, match="site-3"):
        fedctl.run(spec)
    result = fedctl.run(spec, set={"clients.on_error": "skip"})
    assert result.model.params["w"].item() == 2
    assert [event["client"] for event in events(result.path, "task_failed")] == ["site-3"]


@pytest.mark.parametrize("name", ["fedavg", "cyclic", "fedasync"])
def test_a_job_in_which_everybody_is_skipped_fails(name):
    spec = job(workflow=name, clients={"count": 2, "on_error": "skip"}, trainer=trainer(lambda model, client: 1 / 0))
    with pytest.raises(JobError, match=r"usable result(.|\n)*ZeroDivisionError"):
        fedctl.run(spec)


def test_a_workflow_cannot_publish_nan():
    def run(self):
        model = self.load_model()
        model.params = model.params * float("nan")
        self.save_model(model)

    with pytest.raises(JobError, match="key 'w' holds NaN"):
        fedctl.run(job(workflow=workflow(run)))
