"""What several test files share."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import fedctl

VECTORS = Path(__file__).parent / "vectors"
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
needs_fashion_mnist = pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="install Debian's dataset-fashion-mnist")
FEDCTL = [sys.executable, "-m", "fedctl"]

DIGITS_JOB = {
    "workflow": {"type": "fedavg", "num_rounds": 3},
    "clients": {"count": 6},
    "model": {"type": "mlp", "sizes": [64, 16, 10]},
    "data": {"type": "digits", "partition": "dirichlet"},
    "trainer": {"type": "supervised", "batch_size": 32, "optimizer": {"type": "sgd", "lr": 0.1}},
}


class Tensors(nn.Module):
    """A model that is just the named values, as parameters."""

    def __init__(self, **values):
        super().__init__()
        for name, value in (values or {"w": [0.0]}).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value, dtype=torch.float32)))


class AddOne:
    def train(self, model, client):
        for tensor in model.params.values():
            tensor.add_(1)
        return model


class Saved:
    """Keeps each round's model."""

    def __init__(self):
        self.models = []

    @fedctl.hookimpl
    def save_model(self, model):
        self.models.append(model.params.snapshot())


def job(workers=0, **sections):
    """A one-weight job, run in the caller, with some sections replaced."""
    defaults = {"workflow": "fedavg", "clients": {"count": 2}, "model": Tensors, "trainer": AddOne}
    return {**defaults, "executor": {"type": "local", "workers": workers}, **sections}


def digits_job(workers=0, **sections):
    return job(workers, **{**copy.deepcopy(DIGITS_JOB), **sections})


def workflow(body, resumable=False):
    """A workflow whose run() is the given function of the controller."""
    return type("Scripted", (fedctl.ModelController,), {"run": body, "resumable": resumable})


def trainer(train, **methods):
    """A trainer from functions of (model, client)."""
    return type("Scripted", (), {name: staticmethod(f) for name, f in {"train": train, **methods}.items()})


def write_job(spec, path="job.json"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(spec))
    return Path(path)


def cli(*arguments, timeout=120, **options):
    return subprocess.run([*FEDCTL, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def events(run, name):
    return [event for event in read_lines(Path(run) / "events.jsonl") if event["event"] == name]


def timeless(history):
    """A history without its wall times, which no two runs share."""
    return [{key: value for key, value in line.items() if key != "elapsed"} for line in history]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def vector_cases(name):
    """Parametrises a test's `case` over a file of golden vectors."""
    vectors = json.loads((VECTORS / f"{name}.json").read_text())
    cases = [{**case, "tolerance": vectors["tolerance"]} for case in vectors["cases"]]
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def assert_matches(params, expected, case):
    assert set(params) == set(expected)
    for name, value in expected.items():
        actual = torch.as_tensor(params[name])
        torch.testing.assert_close(actual, torch.tensor(value, dtype=actual.dtype), **case["tolerance"])


_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def needs_cuda(test):
    return _CUDA[0](_CUDA[1](test))


def on_cuda(*values):
    """A parameter of a test that needs CUDA."""
    return pytest.param(*values, marks=_CUDA)


on_each_device = pytest.mark.parametrize("device", ["cpu", on_cuda("cuda")])
