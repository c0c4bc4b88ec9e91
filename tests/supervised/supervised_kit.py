"""A tiny stand-in for the engine, so that these tests drive the trainer directly."""

import copy
import functools

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fedctl import Client, FLModel, Shard, allocator_for
from fedctl.personal import personal_params
from fedctl.workspace import Workspace, initial_params
from fedctl_plugins.supervised.trainer import Supervised

CPU = torch.device("cpu")


def labelled(*shape, count=120, classes=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, *shape, generator=generator, dtype=dtype)
    return TensorDataset(x, torch.randint(classes, (count,), generator=generator))


def tokens(length=6, count=120):
    generator = torch.Generator().manual_seed(1)
    x = torch.randint(20, (count, length), generator=generator)
    return TensorDataset(x, torch.randint(4, (count,), generator=generator))


def _seeded(build):
    torch.manual_seed(0)
    return build()


class Federation:
    """Clients that hold consecutive rows of a dataset, with a prepared trainer. `module` may be a function."""

    def __init__(self, module, dataset, sizes=(14, 10, 14, 7), **options):
        self.module = copy.deepcopy(module) if isinstance(module, torch.nn.Module) else _seeded(module)
        self.states, self.turns = {}, 0
        self.trainer = Supervised(**{"batch_size": 4, **options})
        ends = np.cumsum(sizes)
        self.shards = [Shard(dataset, np.arange(end - size, end)) for size, end in zip(sizes, ends, strict=True)]
        self.params = initial_params(self.module, None, self.trainer.local_keys, allocator_for(CPU))
        self.workspace = Workspace(self.module, CPU)
        sample = self.client(int(np.argmax(sizes)), self.params)
        self.resolved = self.trainer.prepare_job(FLModel(params=self.params), sample, np.array(sizes))
        self.notes = [message for _, message in sample.notes]

    @property
    def fallbacks(self):
        return [note for note in self.notes if "ordinary loop" in note]

    def client(self, index, params, test_data=None):
        @functools.cache
        def load():
            return self.workspace.load(personal_params(params, self.states.get(index)))

        seed = 1000 * self.turns + index
        datasets = self.shards[index], test_data
        return Client(f"site-{index}", index, {}, CPU, seed, lambda: datasets, load, self.states.get(index))

    def train(self, tasks=None, members=None, **fields):
        """One turn for each member. A failure is returned, as `train_cohort` does."""
        members = range(len(self.shards)) if members is None else members
        tasks = tasks or [FLModel(params=self.params, **fields) for _ in members]
        clients = [self.client(index, task.params) for index, task in zip(members, tasks, strict=True)]
        if self.trainer.cohort_size > 1:
            results = self.trainer.train_cohort(tasks, clients)
        else:
            results = [self._alone(task, client) for task, client in zip(tasks, clients, strict=True)]
        for client in clients:
            self.notes += [message for _, message in client.notes]
            self.states[client.index] = client.changed_state() or self.states.get(client.index)
        self.turns += 1
        return results

    def _alone(self, task, client):
        client.reseed()
        try:
            return self.trainer.train(task, client)
        except Exception as error:
            return error

    def evaluate(self, index=0, test_data=None):
        return self.trainer.evaluate(FLModel(params=self.params), self.client(index, self.params, test_data))


def assert_same(results, references, tolerance=2e-5):
    for result, reference in zip(results, references, strict=True):
        for outcome in (reference, result):
            if isinstance(outcome, Exception):
                raise outcome
        torch.testing.assert_close(result.params.read(), reference.params.read(), atol=tolerance, rtol=tolerance)
        torch.testing.assert_close(result.metrics, reference.metrics, atol=tolerance, rtol=tolerance)
        assert result.num_samples == reference.num_samples


def pair(module, dataset, **options):
    """A stacked federation and its reference."""
    return Federation(module, dataset, **options), Federation(module, dataset, **{**options, "cohort": 1})


def assert_stacks(module, dataset, tolerance=2e-5, **options):
    stacked, ordinary = pair(module, dataset, **options)
    results = stacked.train()
    assert_same(results, ordinary.train(), tolerance)
    assert stacked.resolved["cohort"] > 1 and not stacked.fallbacks, stacked.fallbacks
    assert all(result.params != stacked.params for result in results)
