import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedctl
from support import digits_job, events, job, timeless, workflow

pytestmark = pytest.mark.skipif(importlib.util.find_spec("flwr") is None, reason="needs the flower extra")

APP = """
import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ArrayRecord, ConfigRecord, Context

class Counting(NumPyClient):
    def __init__(self, cid="0", step=1):
        self.index, self.step, self.calls = int(cid), step, 0

    def get_parameters(self, config):
        return [np.random.rand(2), np.array(5)]

    def fit(self, parameters, config):
        self.calls += 1
        parameters[0] += self.calls * self.step
        return parameters, 1 + self.index, {"round": config["server_round"]}

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()), 7, {"accuracy": config["a"] + config["b"]}

class Stateful(NumPyClient):
    def __init__(self, context):
        self.context = context

    def fit(self, parameters, config):
        state = self.context.state
        assert not (config["server_round"] == 3 and __import__("os").path.exists("armed"))
        if "sum" not in state:
            state["sum"], state["notes"] = ArrayRecord([np.zeros(1)]), ConfigRecord({"raw": b"\\xff"})
        assert state["notes"]["raw"] == b"\\xff"
        total = state["sum"].to_numpy_ndarrays()[0] + self.context.run_config["step"]
        state["sum"] = ArrayRecord([total])
        return [parameters[0] + total * self.context.node_config["num-partitions"]], 1, {}

class TooMany(NumPyClient):
    def fit(self, parameters, config):
        return parameters * 2, 1, {}

def client_fn(ctx: Context):
    return Stateful(ctx).to_client()

def fresh(cid: str):
    return Counting(cid)

instance = Counting()
app = ClientApp(client_fn=client_fn)
"""

QUICKSTART = """
from collections import OrderedDict
import torch
from flwr.client import NumPyClient
from torch import nn

def Net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))

class FlowerClient(NumPyClient):
    def __init__(self, net, x):
        self.net, self.x = net, x

    def fit(self, parameters, config):
        pairs = zip(self.net.state_dict().keys(), parameters)
        self.net.load_state_dict(OrderedDict({k: torch.tensor(v) for k, v in pairs}), strict=True)
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.net(self.x), (self.x.sum(1) > 0).long()).backward()
            optimizer.step()
        return [v.cpu().numpy() for v in self.net.state_dict().values()], len(self.x), {}

def make(index):
    return FlowerClient(Net(), torch.randn(10 + 7 * index, 4, generator=torch.Generator().manual_seed(index)))

def client_fn(context):
    return make(context.node_config["partition-id"]).to_client()
"""


def flower(name, **options):
    Path("app.py").write_text(APP)
    return {"type": "flower", "client": f"app:{name}", **options}


def test_fedavg_gives_what_flowers_own_aggregation_gives(monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    from flwr.server.strategy.aggregate import aggregate

    Path("quickstart.py").write_text(QUICKSTART)
    spec = job(
        clients={"count": 3}, model="quickstart:Net", trainer={"type": "flower", "client": "quickstart:client_fn"}
    )
    start = fedctl.run({**spec, "workflow": workflow(lambda self: self.save_model(self.load_model()))})
    exec(QUICKSTART, namespace := {})
    arrays = [tensor.numpy() for tensor in start.model.params.values()]
    for _ in range(5):
        arrays = aggregate([namespace["make"](index).fit(arrays, {})[:2] for index in range(3)])
    for actual, expected in zip(fedctl.run(spec).model.params.values(), arrays, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "total"), [("Counting", {"step": 2}, 30), ("instance", {}, 15), ("fresh", {}, 5)]
)
def test_a_class_or_instance_is_kept_for_each_client_and_a_function_is_called_for_each_turn(name, options, total):
    result = fedctl.run(job(clients={"count": 3}, trainer=flower(name, options=options)))
    assert result.model.params["w"].item() == pytest.approx(total)
    assert [line["metrics"]["round"] for line in result.history] == pytest.approx([1, 2, 3, 4, 5])


def test_workers_change_nothing_and_a_job_needs_no_model():
    sections = {"workflow": {"type": "fedavg", "num_clients": 3}, "clients": {"count": 5}, "model": None}
    inline, pooled = (fedctl.run(job(workers, trainer=flower("Counting"), **sections)) for workers in (0, 2))
    assert inline.model.params == pooled.model.params
    assert timeless(inline.history) == timeless(pooled.history)
    assert inline.model.params["array0"].min() > 5
    assert inline.model.params["array1"].item() == 5


def test_the_contexts_state_follows_its_client_through_a_resume():
    trainer = flower("client_fn", run_config={"step": 0.5})
    Path("armed").touch()
    with pytest.raises(fedctl.JobError, match="AssertionError"):
        fedctl.run(job(model="support:Tensors", trainer=trainer, checkpoint={"every_seconds": 0}), output="run")
    Path("armed").unlink()
    assert fedctl.resume("run").model.params["w"].item() == 1 + 2 + 3 + 4 + 5


def test_evaluate_gets_the_config_and_the_tasks_meta():
    def run(self):
        model = fedctl.FLModel(params={"w": [1.0, 2.0]}, meta={"b": 0.25})
        results.extend(self.send_model_and_wait("evaluate", model, ["site-1"]))

    results = []
    fedctl.run(job(workflow=workflow(run), trainer=flower("Counting", config={"a": 0.5})))
    assert [(result.metrics, result.num_samples) for result in results] == [({"loss": 3, "accuracy": 0.75}, 7)]


def test_the_jobs_own_test_set_is_scored_without_the_client():
    assert "test_accuracy" in fedctl.run(digits_job(trainer=flower("fresh", options={"cid": "1"}))).metrics


@pytest.mark.parametrize(
    ("name", "message"),
    [("TooMany", "gave 2 arrays, but the model's state_dict has 1"), ("app", "name the client_fn"), ("nope", "nope")],
)
def test_a_client_that_does_not_fit_says_why(name, message):
    with pytest.raises(fedctl.JobError, match=message):
        fedctl.run(job(trainer=flower(name)))


def test_flower_is_imported_with_its_telemetry_off():
    program = """
import os
from fedctl_plugins.adapters.flower_context import import_flower
import_flower()
assert "FLWR_TELEMETRY_ENABLED" not in os.environ
from flwr.supercore import telemetry
assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
"""
    environment = {name: value for name, value in os.environ.items() if name != "FLWR_TELEMETRY_ENABLED"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_simulation_warns_that_a_site_would_refuse_meta_as_config():
    def run(self):
        self.send_model_and_wait("evaluate", fedctl.FLModel(params={"w": [1.0]}, meta={"a": 9}), ["site-1"])

    fedctl.run(job(workflow=workflow(run), trainer=flower("Counting", config={"a": 1, "b": 2})), "run")
    assert any("meta changes 'a'" in event["message"] for event in events("run", "log"))
