"""The workflow and trainer with which ``check_executor`` exercises every field of a task and an outcome."""

import os
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from fedctl.aggregation import WeightedMean
from fedctl.controller import ModelController
from fedctl.model import FLModel, ParamsType
from fedctl.participant import Client


def three_clients_data() -> tuple[list[TensorDataset], TensorDataset]:
    """Random examples, already divided by client so that real sites get what a simulation's clients do."""
    *train, test = (TensorDataset(torch.rand(size, 64), torch.randint(10, (size,))) for size in (40, 70, 100, 50))
    return train, test


class Probe(ModelController):
    """Reports all that it hears as metrics, by client, so that the order of arrival does not matter."""

    task_extras = ("given",)
    reply_extras = ("echo",)

    def __init__(self, task: str = "train") -> None:
        super().__init__()
        self.task = task
        self.task_names = (task,)

    def run(self) -> None:
        model = self.load_model()
        self.save_model(self.load_model("second"), "second")
        for number in self.rounds(3):
            model.meta, model.extras = {"step": number + 1}, {"given": torch.tensor([number + 0.5])}
            self.send_model(self.task, model)
            results = sorted((self.receive() for _ in self.clients), key=lambda result: str(result.client))
            mean, metrics = WeightedMean(), {}
            for result in results:
                if result.error is not None:
                    metrics[f"{result.client}'s error has its type"] = float("ZeroDivisionError" in result.error)
                    continue
                mean.add(result)
                heard = {**(result.metrics or {}), "extras": result.extras["echo"].item(), "weight": result.num_samples}
                metrics |= {f"{result.client}'s {name}": value for name, value in heard.items()}
            model = FLModel(params=mean.result().params, metrics=metrics)
            self.save_model(model)


class ProbeTrainer:
    """``marker`` is a file that does not exist yet, and ``host`` the process that must not be killed."""

    def __init__(self, marker: str = "", host: int = 0) -> None:
        self._marker, self._host = Path(marker), host

    def train(self, model: FLModel, client: Client) -> FLModel:
        client.state["turns"] = client.state.get("turns", 0) + 1
        if (client.index, model.current_round) == (0, 1):
            raise ZeroDivisionError("failing as scripted")
        metrics = {"count of turns in client.state": client.state["turns"], "seeded draw": torch.rand(()).item()}
        is_difference = client.index % 2
        for tensor in model.params.values():  # in place: what a trainer receives is its own
            tensor.mul_(-0.5 if is_difference else 0.5).add_(model.meta["step"] + client.index)
        kind = ParamsType.DIFF if is_difference else ParamsType.FULL
        extras = {"echo": model.extras["given"] * 2}
        return FLModel(kind, model.params, metrics=metrics, num_samples=client.index + 1, extras=extras)

    def crash_once(self, model: FLModel, client: Client) -> FLModel:
        can_mark = self._marker.parent.is_dir() and not self._marker.exists()
        if (client.index, model.current_round) == (1, 1) and os.getpid() != self._host and can_mark:
            self._marker.touch()
            os._exit(1)
        return self.train(model, client)

    def hang(self, model: FLModel, client: Client) -> FLModel:
        if self._marker.parent.is_dir():
            self._marker.touch()
        for _ in range(600):
            time.sleep(0.1)
        return model
