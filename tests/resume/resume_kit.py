"""The jobs that the resume tests interrupt, and what they compare."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import fedctl
from support import digits_job, read_lines, timeless

WORKFLOWS = {
    "cyclic": {"type": "cyclic", "num_rounds": 10, "num_clients": 3},
    "fedavg": {"type": "fedavg", "num_rounds": 10, "num_clients": 7, "server_optimizer": "adam"},
    "fedasync": {"type": "fedasync", "num_rounds": 40, "concurrency": 8},
    "fedbuff": {"type": "fedbuff", "num_rounds": 14, "concurrency": 8, "server_optimizer": "momentum"},
    "fedbuff-time-up": {
        "type": "fedbuff",
        "num_rounds": 12,
        "concurrency": 4,
        "time_budget": 0.8,
        "broadcast_manner": "after_aggregating",
        "overselection": True,
        "staleness_toleration": 2,
    },
    "fedcrdt": {"type": "fedcrdt", "num_rounds": 12, "num_clients": 5},
    "gossip": {"type": "gossip", "num_rounds": 7, "sync_freq": 2, "mixing": "push_sum"},
    "scaffold": {"type": "scaffold", "num_rounds": 10, "num_clients": 6},
}


def net():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 10)
    )


def eventful_job(name, **sections):
    """Stacked cohorts of clients that keep a layer in their state, reply late, drop out and go offline."""
    clients = {
        "count": 12,
        "reply_delay": {"type": "lognormal", "per_client": name.startswith("fedb")},
        "dropout": 0.15,
        "offline": {"type": "periodic", "online_seconds": 20, "offline_seconds": 3},
        "sampler": "group",
    }
    trainer = {"type": "supervised", "steps": 2, "batch_size": 16, "cohort": 3, "local_keys": ["2.bias"]}
    parts = {"workflow": WORKFLOWS[name], "clients": clients, "model": "resume_kit:net", "trainer": trainer}
    usual = {"data": "digits", "evaluate": {"every": 2, "best": "test_loss"}, "checkpoint": {"every_seconds": 0}}
    return digits_job(**{**parts, **usual, **sections})


class Counts:
    """Keeps a counter and a tensor for each client, and draws random numbers."""

    def train(self, model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        client.state["noise"] = client.state.get("noise", 0) + torch.rand(1)
        for tensor in model.params.values():
            tensor.add_(client.state["noise"] / client.state["turns"])
        return fedctl.FLModel(params=model.params, metrics={"turns": client.state["turns"]})


def toy_job(num_rounds=8, workflow=None, **sections):
    return {
        "workflow": {"type": "fedbuff", "num_rounds": num_rounds, "concurrency": 4} if workflow is None else workflow,
        "clients": {"count": 6, "reply_delay": "pareto", "dropout": 0.1},
        "model": {"type": "mlp", "sizes": [2, 2]},
        "trainer": "resume_kit:Counts",
        "executor": {"type": "local", "workers": 0},
        "checkpoint": {"every_seconds": 0},
        **sections,
    }


class InterruptAfter:
    """Ctrl-C in the middle of the round that follows this many."""

    def __init__(self, rounds):
        self.rounds = rounds

    @fedctl.hookimpl
    def save_model(self, controller):
        if controller.current_round == self.rounds:
            raise KeyboardInterrupt


def interrupted(spec, output, after):
    try:
        fedctl.run(spec, output, plugins=[InterruptAfter(after)])
    except KeyboardInterrupt:
        return Path(output)
    raise AssertionError("the job ended before its interruption")


def checkpoints(run):
    return sorted(Path(run).glob("checkpoint/*.safetensors"))


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def outcome(run):
    """All that a run leaves which a resume must reproduce: each model's bits, the history and the summary."""
    run = Path(run)
    files = [*run.glob("*.safetensors"), *run.glob("models/*.safetensors")]
    summary = json.loads((run / "summary.json").read_text())
    return {
        "history": timeless(read_lines(run / "history.jsonl")),
        "summary": {key: summary[key] for key in ("status", "rounds", "metrics", "best", "tasks")},
        **{
            f"{file.relative_to(run)}:{name}": tensor.numpy().tobytes()
            for file in files
            for name, tensor in safetensors.torch.load_file(file).items()
        },
    }
