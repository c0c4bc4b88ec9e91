"""Small datasets whose rows carry their own numbers, and a way to see which of them each client gets."""

import torch
from torch.utils.data import TensorDataset

import fedctl
from support import job, trainer


def numbered(size: int = 60, first: int = 0, flip: bool = False):
    numbers = torch.arange(first, first + size)
    return TensorDataset(numbers.float().unsqueeze(1), (numbers + flip) % 2)


def examples_by_client(held_out=False, **sections):
    """What each client's trainer is given in a one-round job."""
    seen = {}

    def train(model, client):
        dataset = client.test_data if held_out else client.data
        seen[client.name] = [dataset[index] for index in range(len(dataset or ()))]
        return model

    def evaluate(model, client):
        return fedctl.FLModel(metrics={"loss": 0.0})

    rounds = {"type": "fedavg", "num_rounds": 1}
    fedctl.run(job(workflow=rounds, trainer=trainer(train, evaluate=evaluate), **sections))
    return seen


def rows_by_client(held_out=False, **sections):
    """The same, as the numbers of the rows."""
    examples = examples_by_client(held_out, **sections)
    return {name: [int(inputs) for inputs, _ in own] for name, own in examples.items()}
