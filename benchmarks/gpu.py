"""The two GPU benchmarks, whose targets are for one H100. Prints a JSON line for each, and exits 1 if one is missed.

`--device cpu --parameters 100000 --rounds 3` checks the script itself, and says nothing about the targets.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from types import SimpleNamespace

import torch

import fedctl
import workloads
from definitions import WORKLOADS
from peer_fedctl import job_for

SPEEDUP, BANDWIDTH_SHARE = 20, 0.6
AGENTS = 32


def median_seconds(work, device, repeats):
    """Leaves out a first run."""
    marks = []
    for _ in range(repeats + 1):
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
    return median_gap(marks)


def median_gap(marks):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(marks))


def plain_round(s, device):
    """A sequential loop, with its data and its sums on the device."""
    x, y = (tensor.to(device).split(s.samples) for tensor in workloads.train_set())
    model, rng = workloads.MLP().to(device), random.Random(0)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def one_round():
        total = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        for client in rng.sample(range(s.clients), s.per_round):
            model.load_state_dict(state)
            workloads.train(model, x[client], y[client])
            for name, tensor in model.state_dict().items():
                total[name].add_(tensor, alpha=1 / s.per_round)
        state.update(total)

    return median_seconds(one_round, device, s.rounds - 1)


def training(device, rounds):
    s = SimpleNamespace(**{**WORKLOADS["device"], "rounds": rounds}, workload="device", silo=False)
    with tempfile.TemporaryDirectory() as folder:
        result = fedctl.run({**job_for(s), "executor": {"type": "gpu", "devices": [str(device)]}}, output=folder)
    ours, plain = median_gap([line["elapsed"] for line in result.history]), plain_round(s, device)
    figures = {"round_s": ours, "plain_round_s": plain, "accuracy": result.metrics["test_accuracy"]}
    return {"benchmark": "device", **figures, "ratio": plain / ours, "target": SPEEDUP}


def mixing(device, parameters):
    """A step of the gossip workflow on a ring, against one read and one write of each model."""
    models = [fedctl.Params({"w": torch.randn(parameters, device=device)}) for _ in range(AGENTS)]
    copies = torch.empty(AGENTS, parameters, device=device)
    moved = 2 * copies.nbytes

    def copy():
        for target, model in zip(copies, models, strict=True):
            target.copy_(model.flats[0])

    copy_s = median_seconds(copy, device, 20)
    swarm = fedctl.Swarm(fedctl.Topology("ring", AGENTS), models[0], {"models": models})
    step_s = median_seconds(lambda: [swarm.end_turn(rank, None) for rank in range(AGENTS)], device, 20)
    figures = {"step_s": step_s, "step_gb_s": moved / step_s / 1e9, "copy_gb_s": moved / copy_s / 1e9}
    return {"benchmark": "gossip", **figures, "ratio": copy_s / step_s, "target": BANDWIDTH_SHARE}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--rounds", type=int, default=WORKLOADS["device"]["rounds"])
    parser.add_argument("--parameters", type=int, default=25_000_000)
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device")
    if args.rounds < 2:
        parser.error("--rounds must be 2 or more, since the first is left out")
    hardware = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "cpu"
    missed = False
    for benchmark, size in ((training, args.rounds), (mixing, args.parameters)):
        result = benchmark(args.device, size)
        print(json.dumps({**result, "hardware": hardware, "torch": torch.__version__}), flush=True)
        missed |= result["ratio"] < result["target"]
    return int(missed and args.device.type == "cuda")


if __name__ == "__main__":
    sys.exit(main())
