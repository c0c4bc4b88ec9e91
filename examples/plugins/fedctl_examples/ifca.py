from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch.utils.data import TensorDataset

from fedctl import ClientCount, FLModel, ModelController, Registry, WeightedMean, hookimpl


@dataclass(eq=False)
class Ifca(ModelController):
    """Clustered federated learning (Ghosh et al. 2020): each client trains the one of k models that fits it best.

    Args:
        k: How many models there are. They are saved as cluster-0, cluster-1 and so on.
        num_rounds: How many rounds to run.
        num_clients: How many clients take part in a round; by default, all.
    """

    resumable = True

    k: PositiveInt = 2
    num_rounds: NonNegativeInt = 10
    num_clients: ClientCount | None = None

    def run(self) -> None:
        models = {f"cluster-{i}": self.load_model(f"cluster-{i}") for i in range(self.k)}
        for _ in self.rounds(self.num_rounds):
            clients, best = self.sample_clients(self.num_clients), {}
            for name, model in models.items():
                for result in self.send_model_and_wait("evaluate", model, clients):
                    if result.num_samples:
                        fit = result.metrics["test_loss"], name
                        best[result.client] = min(best.get(result.client, fit), fit)
            metrics = {}
            for name, model in models.items():
                members, mean = [client for client in best if best[client][1] == name], WeightedMean()
                self.send_model_and_wait("train", model, members, aggregator=mean)
                if (params := mean.result().params) is not None:
                    model.params = params
                self.save_model(model, name)
                metrics[name] = sorted(members)
            self.save_model(FLModel(metrics=metrics))


def opposed_lines(clients: PositiveInt) -> list[TensorDataset]:
    """Points near y = 2x for every other client, and near y = -2x for the rest, which no one line can fit.

    Args:
        clients: How many clients the job has.
    """
    inputs = torch.randn(clients, 64, 1)
    return [TensorDataset(x, 2 * (-1) ** i * x + 0.1 * torch.randn_like(x)) for i, x in enumerate(inputs)]


@hookimpl
def register(registry: Registry) -> None:
    registry.add("workflow", "ifca", Ifca)
    registry.add("data", "opposed_lines", opposed_lines)
