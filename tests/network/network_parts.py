"""Models, data and trainers for the network tests. Each deployment gets a copy beside its job, as `parts`."""

import ctypes
import os
import signal
import time
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedctl
from fedctl_workflows.fedavg import FedAvg


class Vector(nn.Module):
    def __init__(self, size: int = 1, frozen: int = 0, dtype: str = "float32"):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size, dtype=getattr(torch, dtype)))
        if frozen:
            self.base = nn.Parameter(torch.rand(frozen), requires_grad=False)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
        self.tied = self.w
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("count", torch.tensor(9))
        self.register_buffer("mask", torch.tensor([False, False]))
        self.register_buffer("nothing", torch.zeros(0))


class MixedTrainer:
    def train(self, model, client):
        params = model.params
        params["w"].fill_(2 * client.index)
        params["mean"].fill_(4 * client.index)
        params["count"].fill_(10 + client.index)
        params["mask"][client.index] = True
        return model


class Count:
    """Adds its number of turns so far, so that a turn counted twice or a state out of step shows in the model."""

    def __init__(self, step: float = 1.0, epochs: int = 2):
        self.step = step

    def train(self, model, client):
        turns = client.state["turns"] = client.state.get("turns", 0) + 1
        client.state["secret"] = "stays-at-the-site"
        while Path(client.config.get("held_by", "nothing")).exists():
            time.sleep(0.01)
        model.params["w"].add_(self.step * turns * (client.index + 1))
        model.metrics, model.num_samples = {"train_loss": float(turns)}, 1
        if "control" in model.extras:
            model.extras = {"control_delta": model.params - model.extras["control"]}
        return model

    def evaluate(self, model, client):
        return fedctl.FLModel(metrics={"index": client.index}, num_samples=1)


class WithExtras(FedAvg):
    task_extras = reply_extras = ("it", "other")


class Draw:
    def train(self, model, client):
        metrics = {client.name: client.seed % 1000, f"rows of {client.name}": int(client.data.indices.sum())}
        return fedctl.FLModel(params=model.params, metrics=metrics)


def marked(size: int):
    """A random number at the start of each MB. The rest is fresh pages, which are zeros and cost nothing to make."""
    weights = torch.empty(size)
    weights[:: 1 << 18].uniform_()
    return nn.ParameterDict({"w": weights})


def checksum(params):
    return zlib.crc32(params.flats[0].numpy())


class Echo:
    def train(self, model, client):
        model.meta = {"checksum": checksum(model.params)}
        return model


class ThereAndBack(fedctl.ModelController):
    def run(self):
        model = self.load_model()
        [result] = self.send_model_and_wait(data=model)
        assert checksum(model.params) == result.meta["checksum"] == checksum(result.params)


class Stubborn:
    """The site "slow" holds the GIL for a long time, "raises" fails in the second round, and "stuck" never ends."""

    def __init__(self, seconds: float):
        self.seconds = seconds

    def train(self, model, client):
        if client.name == "raises" and model.current_round == 1:
            raise RuntimeError("the disk caught fire")
        if client.name == "stuck":
            time.sleep(600)
        if client.name == "slow" and model.current_round == 0:
            ctypes.PyDLL(None).usleep(int(self.seconds * 1e6))
        model.params["w"].add_(1 + client.index)
        return model


def too_much(extra):
    return {"it": "x" * (16 << 20) if extra == "text" else [*torch.zeros(100_001)]}


class Overloads:
    def __init__(self, extra: str):
        self.extra = extra

    def train(self, model, client):
        model.extras = too_much(self.extra)
        return model


class KillsTheServer:
    """A plugin. The server dies in the middle of a round, once."""

    def __init__(self, round: int):
        self.round = round

    @fedctl.hookimpl
    def after_receive(self, controller):
        if controller.current_round == self.round and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def rows(path: fedctl.InputPath, scale: float = 1.0):
    """A number on each line, whose class is its sign. The same rows serve as the test set."""
    x = torch.tensor([[float(line)] for line in path.read_text().split()]) * scale
    dataset = TensorDataset(x, (x[:, 0] > 0).long())
    return dataset, dataset


def database(dsn: str, source: str, schema: str, tables: dict):
    return rows(Path("rows.txt").resolve())


database.own_at_sites = ("schema",)


def in_runs(examples, clients, rng, length: int = 1):
    return torch.arange(len(examples)).numpy() // length % clients


class Helpful(Count):
    """Has a helper method that is no task, and tells more than it should when asked."""

    def train(self, model, client):
        return self.secrets(model, client) if model.meta.get("tell") else model

    def secrets(self, model, client):
        return fedctl.FLModel(params=model.params, extras={"rows": torch.arange(3)})


class Configured(Count):
    meta_is_options = True


def with_frozen_bias():
    module = torch.nn.Linear(1, 2)
    module.bias.requires_grad_(False)
    return module


class StateDict:
    def train(self, model, client):
        return fedctl.FLModel(params=client.module.state_dict())


class WholeModule:
    """Moves a local tensor on by one, and returns every tensor of the module."""

    local_keys = ("1.bias",)

    def train(self, model, client):
        tensors = client.module.state_dict()
        tensors["1.bias"].add_(1)
        extras = {"it": model.params} if model.meta.get("echo") else {}
        return fedctl.FLModel(params=tensors, extras=extras, metrics={"bias": tensors["1.bias"][0]})


class Blurts:
    def __init__(self, stage: str):
        self.stage = stage

    def train(self, model, client, stage="train"):
        client.log("logged 4711", "warning")
        if stage == self.stage:
            raise KeyError("patient 4711")
        return model

    def evaluate(self, model, client):
        return self.train(model, client, "evaluate")


class StuckScoring(Count):
    def evaluate(self, model, client):
        while client.index and Path("stuck").exists():
            time.sleep(0.01)
        return super().evaluate(model, client)


class Silence:
    """A filter that lets nothing through."""

    def encode(self, tensors, client):
        return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}

    def decode(self, tensors, max_size):
        return tensors


class Noise(Silence):
    def encode(self, tensors, client):
        return {name: tensor + torch.randn_like(tensor) for name, tensor in tensors.items()}


class Offers:
    @fedctl.hookimpl
    def register(self, registry):
        registry.add("trainer", "offered", Count)
