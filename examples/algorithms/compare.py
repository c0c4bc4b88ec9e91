"""Runs the variants of one experiment, and prints each one's test accuracy. Their runs are left under runs/."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import fedctl

KRUM = {"type": "krum", "num_malicious": 20}
EXPERIMENTS: dict[str, dict[str, dict[str, Any]]] = {
    "poisoning": {
        "no_attack": {"plugins": []},
        "mean": {},
        "median": {"workflow.aggregator": "median"},
        "trimmed_mean": {"workflow.aggregator": {"type": "trimmed_mean", "beta": 0.2}},
        "krum": {"workflow.aggregator": KRUM},
        "multi_krum": {"workflow.aggregator": {**KRUM, "select": 60}},
    },
    "skew": {
        "fedavg": {},
        "fedprox_0.1": {"trainer.proximal_mu": 0.1},
        "fedprox_1": {"trainer.proximal_mu": 1},
        "scaffold": {"workflow": {"type": "scaffold", "num_rounds": 60, "num_clients": 20}},
        "momentum": {"workflow.server_optimizer": "momentum"},
        "adam": {"workflow.server_optimizer": {"type": "adam", "lr": 0.01}},
        "int8": {"filters": ["quantize"]},
        "top_k_int8": {"filters": ["top_k", "quantize"]},
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("variants", nargs="*", help="by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST's IDX files")
    arguments = parser.parse_args()
    variants, job = EXPERIMENTS[arguments.experiment], Path(__file__).with_name(f"{arguments.experiment}.json")
    if unknown := set(arguments.variants) - set(variants):
        parser.error(f"unknown variant {unknown.pop()!r}; choose from {', '.join(variants)}")
    data = {"data.path": str(arguments.data.resolve())} if arguments.data else {}
    for name in arguments.variants or variants:
        for seed in arguments.seeds:
            try:
                history = fedctl.run(job, set={"name": name, "seed": seed, **data, **variants[name]}).history
            except fedctl.JobError as error:
                print(f"{name}, seed {seed}: failed: {' '.join(str(error).split())}")
                continue
            scores = [line["metrics"]["test_accuracy"] for line in history if "test_accuracy" in line["metrics"]]
            print(f"{name}, seed {seed}: {statistics.mean(scores[-10:]):.1%}", flush=True)


if __name__ == "__main__":
    main()
