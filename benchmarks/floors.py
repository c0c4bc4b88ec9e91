"""The least time that a round of each workload could take on this machine's cores, with no framework at all."""

import os
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode

import workloads
from definitions import WORKLOADS

CORES = len(os.sched_getaffinity(0))


def best_seconds(work):
    return min(timeit.repeat(work, number=1, repeat=7))


def arithmetic(name):
    """The products of the clients' steps, at the rate of one large product."""
    workload, square = WORKLOADS[name], torch.rand(1024, 1024)
    rate = 2 * len(square) ** 3 / best_seconds(lambda: square @ square)
    images, labels = torch.rand(workload["samples"], 1, 28, 28), torch.zeros(workload["samples"], dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        workloads.train(getattr(workloads, workload["model"])(), images, labels)
    return counter.get_total_flops() / rate * (1 if name == "cyclic" else workload["per_round"] / CORES)


def bandwidth(name):
    """Each client copies the model and adds to it, and all but the first are folded into the mean."""
    model, copy, clients = torch.ones(100_000_000), torch.ones(100_000_000), WORKLOADS[name]["per_round"]
    turn, fold = best_seconds(lambda: copy.copy_(model).add_(1)), best_seconds(lambda: copy.add_(model))
    return (clients * turn + (clients - 1) * fold) / CORES


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Workload | Bound by | Floor, ms |\n|---|---|--:|")
    for name in ("device", "classic", "cnn", "cyclic", "silo"):
        floor = bandwidth if name == "silo" else arithmetic
        print(f"| {name} | {floor.__name__} | {floor(name) * 1e3:.3g} |")
