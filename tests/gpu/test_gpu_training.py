"""Ordinary models and mishaps on a device. Each test also runs on the CPU, through the same executor."""

import os

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedctl
from deployment import Deployment
from fedctl import FLModel
from support import cli, digits_job, events, job, needs_cuda, on_each_device, trainer, write_job


def images():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(512) % 4
    return TensorDataset(torch.randn(512, 3, 16, 16, generator=generator) + labels.view(-1, 1, 1, 1), labels)


def tokens():
    labels = torch.arange(512) % 4
    return TensorDataset(torch.randint(20, (512, 12), generator=torch.Generator().manual_seed(0)), labels)


def convolutions(normalisation, depth=2):
    def build():
        layers = [nn.Conv2d(3, 32, 3, padding=1), normalisation(), nn.Tanh()]
        for _ in range(depth - 1):
            layers += [nn.Conv2d(32, 32, 3, padding=1), normalisation(), nn.Tanh()]
        return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(512, 4))

    return build


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 32), nn.Tanh(), nn.Dropout(0.3), nn.Linear(32, 4))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 32), nn.Linear(32, 4)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embedding(x)).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(20, 16), nn.LSTM(16, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0][:, -1])


STACKED = {
    "group-norm": (convolutions(lambda: nn.GroupNorm(4, 32)), images),
    "batch-norm": (convolutions(lambda: nn.BatchNorm2d(32)), images),
    "six-layers": (convolutions(nn.Identity, depth=6), images),
    "dropout": (with_dropout, images),
    "attention": (Attention, tokens),
}


def on(device):
    return {"type": "gpu", "devices": [device]}


def train(model, data, device, cohort, rounds=2, **options):
    settings = {"type": "supervised", "batch_size": 16, "cohort": cohort, **options}
    sections = {"workflow": {"type": "fedavg", "num_rounds": rounds}, "clients": {"count": 8}}
    result = fedctl.run(job(model=model, data=data, trainer=settings, executor=on(device), **sections))
    return dict(result.model.params), "\n".join(event["message"] for event in events(result.path, "log"))


@on_each_device
@pytest.mark.parametrize("name", STACKED)
def test_a_usual_model_is_stacked_and_trains_as_the_ordinary_loop_does(name, device):
    weights, log = train(*STACKED[name], device, cohort=8)
    assert "ordinary loop" not in log
    torch.testing.assert_close(weights, train(*STACKED[name], device, cohort=1)[0], atol=1e-3, rtol=0)


@on_each_device
def test_an_lstm_trains_as_it_does_on_the_local_executor(device):
    weights, _ = train(Recurrent, tokens, device, cohort="auto")
    torch.testing.assert_close(weights, train(Recurrent, tokens, "cpu", cohort=1)[0], atol=1e-3, rtol=0)


@on_each_device
@pytest.mark.parametrize("cohort", [1, 4])
@pytest.mark.parametrize("fault", ["label", "token"])
def test_one_clients_bad_index_fails_that_client_alone(fault, cohort, device):
    """On CUDA it is an assert in a kernel, after which the process can use the device no more."""

    def data():
        x, y = tokens().tensors
        (y if fault == "label" else x)[200] = 99
        return [TensorDataset(*pair) for pair in zip(x.chunk(4), y.chunk(4), strict=True)]

    def model():
        return nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(48, 4))

    spec = job(model=model, data=data, trainer={"type": "supervised", "cohort": cohort}, executor=on(device))
    spec.update(workflow={"type": "fedavg", "num_rounds": 2}, clients={"count": 4, "on_error": "skip"})
    result = fedctl.run(spec)
    assert [event["client"] for event in events(result.path, "task_failed")] == ["site-2", "site-2"]
    assert len(result.history) == 2


@on_each_device
def test_a_change_to_a_frozen_tensor_does_not_reach_the_next_client(device):
    def model():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))

    def spoil(model, client):
        frozen = client.module[0].weight
        seen = float(frozen.abs().max())
        torch._foreach_add_([frozen.data], 100.0)
        return FLModel(params=model.params, metrics={"seen": seen})

    result = fedctl.run(job(model=model, trainer=trainer(spoil), executor=on(device)))
    assert max(line["metrics"]["seen"] for line in result.history) <= 0.5


@on_each_device
def test_real_sites_train_scaffold_on_their_device(device):
    spec = digits_job(workflow={"type": "scaffold", "num_rounds": 2}, clients={"count": 2}, data="digits")
    with Deployment(spec, share_data=True) as deployment:
        server = deployment.server()
        for name in deployment.names:
            deployment.site(name, None, "--device", device)
        server.ends_with(0)
    torch.testing.assert_close(deployment.params, dict(fedctl.run(spec).model.params), atol=1e-4, rtol=0)


@needs_cuda
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_executor_works_under_each_of_torchs_allocators(allocator):
    spec = write_job(digits_job(executor="gpu"))
    finished = cli("run", spec, "--output", "run", env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert finished.returncode == 0, finished.stderr
    expected = dict(fedctl.run(digits_job()).model.params)
    torch.testing.assert_close(safetensors.torch.load_file("run/model.safetensors"), expected, atol=1e-4, rtol=0)


@needs_cuda
def test_a_cuda_graph_follows_a_rate_that_changes_each_round():
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(768, 16), nn.Tanh(), nn.Linear(16, 4))

    options = {"rounds": 12, "schedule": "cosine", "optimizer": {"type": "sgd", "lr": 0.02, "momentum": 0.5}}
    weights, log = train(model, images, "cuda", cohort=8, **options)
    torch.testing.assert_close(weights, train(model, images, "cpu", cohort=1, **options)[0], atol=1e-3, rtol=0)
    assert "\nreplaying the stacked step" in log
