"""Times the aggregators, filters, server optimisers, workflows and samplers, beside plain PyTorch and Flower.

Clients only add noise to the model, so that a round is all the algorithm's own cost. Everything runs on one core. A
fedctl round includes the engine's checks and events, and its clients see one flat buffer; the plain ones go by tensor.
"""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
import typing

import torch

import fedctl
from fedctl_plugins.aggregators import Krum, Median, TrimmedMean
from fedctl_workflows.gossip import Graph

LARGEST = 10_000_000
LOGNORMAL = {"clients.reply_delay": {"type": "lognormal", "per_client": True}}
SEEDED = {"type": "gaussian", "seed": 0}


def blob(size: int, tensors: int):
    return torch.nn.ParameterDict({f"t{i}": torch.zeros(size // tensors) for i in range(tensors)})


@functools.cache
def noise():
    return torch.randn(LARGEST + 1_000_000, generator=torch.Generator().manual_seed(0))


class AddNoise:
    def train(self, model, client):
        [flat] = model.params.weight_flats(writable=True)
        flat.add_(noise()[client.index :][: len(flat)])
        if "control" in model.extras:
            model.extras = {"control_delta": model.params - model.extras["control"]}
        return model

    def evaluate(self, model, client):
        return fedctl.FLModel(metrics={"loss": 0})


class Stopwatch:
    def __init__(self):
        self.marks = []

    @fedctl.hookimpl
    def save_model(self, name):
        if name is None:
            self.marks.append(time.perf_counter())
        return True  # so that no model is written


def fedctl_rounds(size, tensors, clients, settings, rounds):
    """The seconds of each round but the first, which touches fresh memory."""
    job = {
        "workflow": "fedavg",
        "clients": {"count": clients},
        "model": {"type": blob, "size": size, "tensors": tensors},
        "trainer": AddNoise,
        "executor": {"type": "local", "workers": 0},
    }
    with tempfile.TemporaryDirectory() as scratch:
        fedctl.run(job, scratch, {**settings, "workflow.num_rounds": 1 + rounds}, plugins=[watch := Stopwatch()])
    return [end - start for start, end in itertools.pairwise(watch.marks)]


# The same rounds as one would first write them: each takes the clients' changes, as lists of tensors, one at a time.


def mean(changes, state):
    total, count = next(changes), 1
    for change in changes:
        total, count = [tensor.add_(other) for tensor, other in zip(total, change, strict=True)], count + 1
    return [tensor / count for tensor in total]


def median(changes, state):
    return [torch.stack(tensors).median(dim=0).values for tensors in zip(*changes, strict=True)]


def trimmed_mean(changes, state):
    stacks = (torch.stack(tensors).sort(dim=0).values for tensors in zip(*changes, strict=True))
    return [stack[len(stack) // 5 : -(len(stack) // 5)].mean(dim=0) for stack in stacks]


def krum(changes, state):
    rows = torch.stack([torch.cat(change) for change in changes])
    return rows[torch.cdist(rows, rows).square().sort().values[:, : len(rows) - 3].sum(dim=1).argmin()]


def with_feedback(compress, changes, state):
    def arriving(client, change):
        wanted = torch.cat(change) + state.get(client, 0)
        sent = compress(wanted)
        state[client] = wanted - sent
        return [sent]

    return mean(itertools.starmap(arriving, enumerate(changes)), state)


def to_int8(flat):
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % 256)).view(-1, 256)
    scales = blocks.abs().amax(dim=1, keepdim=True) / 127
    return ((blocks / scales).round().to(torch.int8) * scales).flatten()[: len(flat)]


def largest_tenth(flat):
    places = flat.abs().topk(len(flat) // 10, sorted=False).indices
    return torch.zeros_like(flat).index_copy(0, places, flat[places])


def adam(changes, state):
    steps = []
    for key, change in enumerate(mean(changes, state)):
        m, v = state.get(key, (0, 1e-6))
        m, v = state[key] = 0.9 * m + 0.1 * change, 0.99 * v + 0.01 * change**2
        steps.append(0.1 * m / (v.sqrt() + 1e-3))
    return steps


def scaffold(changes, state):
    return mean((change + [tensor - 1 for tensor in change] for change in changes), state)


def private(changes, state):
    def clipped(change):
        factor = min(1, 1 / float(torch.stack([tensor.norm() for tensor in change]).norm()))
        return [tensor * factor for tensor in change]

    return [tensor + torch.randn_like(tensor) for tensor in mean(map(clipped, changes), state)]


def gossip(changes, state):
    models = list(changes)
    mixed = [[(a + b) / 2 for a, b in zip(own, models[i - 1], strict=True)] for i, own in enumerate(models)]
    centre = mean(([tensor.clone() for tensor in model] for model in mixed), state)
    return sum((a - b).square().sum() for model in mixed for a, b in zip(model, centre, strict=True))


def plain_rounds(size, tensors, clients, combine, rounds):
    weights, state = torch.zeros(size).chunk(tensors), {}

    def one_round():
        shifts = (noise()[client:][:size].chunk(tensors) for client in range(clients))
        combine(([w + shift for w, shift in zip(weights, own, strict=True)] for own in shifts), state)

    return [seconds(one_round) for _ in range(rounds)]


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


CASES = {
    "fedavg": ({}, mean),
    "median": ({"workflow.aggregator": "median"}, median),
    "trimmed_mean": ({"workflow.aggregator": "trimmed_mean"}, trimmed_mean),
    "krum": ({"workflow.aggregator": "krum"}, krum),
    "quantize": ({"filters": ["quantize"]}, functools.partial(with_feedback, to_int8)),
    "top_k": ({"filters": ["top_k"]}, functools.partial(with_feedback, largest_tenth)),
    "adam": ({"workflow.server_optimizer": "adam"}, adam),
    "privacy": ({"workflow.privacy": "gaussian"}, private),
    "scaffold": ({"workflow": "scaffold"}, scaffold),
    "gossip": ({"workflow": "gossip"}, gossip),
}


def beside_plain(size, tensors, clients):
    yield f"{clients} clients, {size:,} weights in {tensors:,} tensors", "Round, ms", "Plain PyTorch, ms", "Ratio"
    for name, (settings, combine) in CASES.items():
        ours = min(fedctl_rounds(size, tensors, clients, settings, 2))
        plain = min(plain_rounds(size, tensors, clients, combine, 2))
        yield name, f"{ours * 1e3:.0f}", f"{plain * 1e3:.0f}", f"{plain / ours:.1f}x"


def robust(size):
    """Only the aggregation, with no job around it."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    from flwr.server.strategy import aggregate as flower

    rows = [noise()[1000 * client :][:size] for client in range(100)]
    arrays, models = [([row.numpy()], 1) for row in rows], [fedctl.Params({"w": row}) for row in rows]

    def combined(aggregator):
        for params in models:
            aggregator.add(fedctl.FLModel(params=params))
        return aggregator.result()

    yield f"100 models of {size:,} weights", "fedctl, ms", "Flower, ms", "Ratio"
    for name, aggregator, theirs in (
        ("mean", fedctl.WeightedMean(), flower.aggregate),
        ("median", Median(), flower.aggregate_median),
        ("trimmed_mean", TrimmedMean(), functools.partial(flower.aggregate_trimmed_avg, proportiontocut=0.2)),
        ("krum", Krum(20), functools.partial(flower.aggregate_krum, num_malicious=20, to_keep=0)),
    ):
        ours, other = seconds(functools.partial(combined, aggregator)), seconds(functools.partial(theirs, arrays))
        yield name, f"{ours * 1e3:.0f}", f"{other * 1e3:.0f}", f"{other / ours:.1f}x"


def per_task(clients, settings, rounds, tasks_per_round):
    return f"{statistics.fmean(fedctl_rounds(1000, 1, clients, settings, rounds)) / tasks_per_round * 1e6:.0f}"


def graphs():
    sizes = (10, 100, 1000)
    yield "Microseconds a task, 1,000 weights", *(f"{size:,} clients" for size in sizes)
    for graph in typing.get_args(Graph):
        settings = {"workflow": {"type": "gossip", "topology": graph}}
        yield f"gossip, {graph}", *(per_task(size, settings, 2000 // size, size) for size in sizes)
    for label, options in {
        "push-sum, running ahead": lambda size: {"topology": "exponential", "mixing": "push_sum", "sync_freq": 3},
        "all to all": lambda size: {"topology": "fully_connected", "peers_per_itr": size - 1},
    }.items():
        jobs = {size: {"workflow": {"type": "gossip", **options(size)}, **LOGNORMAL} for size in sizes}
        yield f"gossip, {label}", *(per_task(size, job, 2000 // size, size) for size, job in jobs.items())
    cells = (per_task(size, {"workflow": "cross_site"}, 1, size * (size + 2)) for size in sizes[:2])
    yield "cross_site", *cells, ""


def populations():
    sizes, fedbuff = (1000, 1_000_000), {"type": "fedbuff", "concurrency": 100, "min_received_num": 10}
    yield "Microseconds a task, about 100 at once", *(f"{size:,} clients" for size in sizes)
    periodic = {"type": "periodic", "online_seconds": 1000, "offline_seconds": 3000}
    for label, (workflow, tasks, settings) in {
        "fedavg": ({"type": "fedavg", "num_clients": 100}, 100, {}),
        "privacy": ({"type": "fedavg", "num_clients": 100, "privacy": {**SEEDED, "delta": 1e-7}}, 100, {}),
        "scaffold": ({"type": "scaffold", "num_clients": 100}, 100, {}),
        "fedasync": ({"type": "fedasync", "concurrency": 100}, 1, {}),
        "fedcrdt": ({"type": "fedcrdt", "num_clients": 50}, 50, {}),
        "fedbuff": (fedbuff, 10, {}),
        "fedbuff, group sampler": (fedbuff, 10, {"clients.sampler": "group"}),
        "fedbuff, responsiveness sampler": (fedbuff, 10, {"clients.sampler": "responsiveness"}),
        "fedbuff, a quarter online": (fedbuff, 10, {"clients.offline": periodic}),
    }.items():
        job = {"workflow": workflow, **LOGNORMAL, **settings}
        yield label, *(per_task(size, job, 2000 // tasks, tasks) for size in sizes)


GROUPS = {
    "small": lambda: beside_plain(200_000, 10, 100),
    "large": lambda: beside_plain(LARGEST, 10, 5),
    "splintered": lambda: beside_plain(200_000, 10_000, 10),
    "robust": lambda: robust(1_000_000),
    "graphs": graphs,
    "populations": populations,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    torch.set_num_threads(1)
    noise()
    for name in parser.parse_args().groups:
        for number, row in enumerate(GROUPS[name]()):
            print(f"| {' | '.join(row)} |", flush=True)
            if number == 0:
                print(f"|---{'|--:' * (len(row) - 1)}|")
        print()
