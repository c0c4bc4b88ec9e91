"""Whole jobs on tensors that a test gives, and the plain PyTorch that they must agree with."""

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import fedctl
from support import events, job


def seeded(build):
    """A model function that gives the same float64 module to the job and to the test."""

    def model():
        torch.manual_seed(0)
        return build().double()

    return model


def normal(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def integers(high, *shape, seed=2):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def supervised_job(model, shards, test=None, rounds=1, lr=0.1, workers=0, workflow="fedavg", **options):
    """A job with a client for each shard. A shard, or the test set, is a dataset or a tuple of tensors."""

    def load():
        clients = [_dataset(shard) for shard in shards]
        return clients if test is None else (clients, _dataset(test))

    return job(
        workers,
        workflow={"type": workflow, "num_rounds": rounds},
        clients={"count": len(shards)},
        model={"type": model},
        data={"type": load},
        trainer={"type": "supervised", "shuffle": False, "optimizer": {"type": "sgd", "lr": lr}, **options},
    )


def run(*arguments, edition=fedctl.EDITION, **options):
    return fedctl.run({**supervised_job(*arguments, **options), "edition": edition})


def _dataset(rows):
    return TensorDataset(*rows) if isinstance(rows, tuple) else rows


def split(tensors, *sizes):
    """Consecutive rows of some tensors, as shards."""
    return list(zip(*(tensor[: sum(sizes)].split(sizes) for tensor in tensors), strict=True))


def batches(tensors, size):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def cross_entropy(module, x, y):
    return F.cross_entropy(module(x), y)


def sgd(module, shard, loss=cross_entropy, batch_size=4, lr=0.1):
    """One pass of the loop that everybody writes."""
    optimizer = torch.optim.SGD(module.parameters(), lr=lr)
    for batch in batches(shard, batch_size):
        optimizer.zero_grad()
        loss(module, *batch).backward()
        optimizer.step()


def average(states, shards):
    """FedAvg's mean. Counters take their largest value."""
    total = sum(len(shard[0]) for shard in shards)
    shares = [len(shard[0]) / total for shard in shards]
    mean = {}
    for name in states[0]:
        values = [state[name] for state in states]
        if values[0].is_floating_point():
            mean[name] = sum(share * value for share, value in zip(shares, values, strict=True))
        else:
            mean[name] = torch.stack(values).amax(0)
    return mean


def fresh(model, state):
    module = model()
    module.load_state_dict({name: tensor.clone() for name, tensor in state.items()})
    module.train()
    return module


def fedavg(model, shards, rounds=1, train=sgd, **options):
    """The state after some rounds in which every turn builds its own module."""
    state = model().state_dict()
    for _ in range(rounds):
        states = []
        for shard in shards:
            module = fresh(model, state)
            train(module, shard, **options)
            states.append(module.state_dict())
        state = average(states, shards)
    return state


def assert_weights(result, state, tolerance=1e-11):
    torch.testing.assert_close(result.model.params.read(), dict(state), rtol=tolerance, atol=tolerance)


def logged(result, level=None):
    return [event["message"] for event in events(result.path, "log") if level in (None, event["level"])]


def was_stacked(result):
    messages = logged(result)
    return any("stacked step" in line for line in messages) and not any("ordinary loop" in line for line in messages)
