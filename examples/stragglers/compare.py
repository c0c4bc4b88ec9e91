"""Compares workflows by simulated time to the target accuracy of job.json, under heavy-tailed reply delays.

Each method gets the best of three values of one server option, chosen on a seed that the results do not use.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

import fedctl

JOB = Path(__file__).with_name("job.json")
TUNING_SEED, SEEDS = 100, (0, 1, 2)
MOST_TASKS, TASKS_PER_EVALUATION = 7500, 50

FEDAVG = {"type": "fedavg", "num_clients": 50, "server_optimizer": "momentum"}
MOMENTUM = "server_optimizer.momentum", (0, 0.5, 0.9)
# The workflow, its tasks in a round, and the option to tune. FedCRDT's stragglers double its 25 clients to about 50.
METHODS = {
    "fedavg": (FEDAVG, 50, *MOMENTUM),
    "fedavg-quorum": ({**FEDAVG, "min_responses": 38}, 50, *MOMENTUM),
    "fedasync": ({"type": "fedasync", "concurrency": 50}, 1, "alpha", (0.3, 0.6, 0.9)),
    "fedbuff": (json.loads(JOB.read_text())["workflow"], 10, "server_lr", (0.5, 1, 2)),
    "fedcrdt": ({"type": "fedcrdt", "num_clients": 25}, 25, "alpha", (0.25, 0.5, 0.9)),
}


def to_target(method: str, value: float, seed: int, data: Path | None) -> tuple[float, float]:
    """The simulated seconds and the tasks sent; infinite if the target was not reached."""
    workflow, tasks_per_round, option, _ = METHODS[method]
    settings = {
        "seed": seed,
        "workflow": {**workflow, "num_rounds": MOST_TASKS // tasks_per_round},
        f"workflow.{option}": value,
        "evaluate.every": TASKS_PER_EVALUATION // tasks_per_round,
        **({"data.path": str(data.resolve())} if data else {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        result = fedctl.run(JOB, output=folder, set=settings)
        events = map(json.loads, (result.path / "events.jsonl").read_text().splitlines())
        tasks = sum(event["event"] == "task_sent" for event in events)
    if result.metrics["test_accuracy"] < json.loads(JOB.read_text())["stop"]["at_least"]:
        return math.inf, math.inf
    return result.history[-1]["time"], tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST's IDX files, if not Debian's")
    arguments = parser.parse_args()
    print("| Method | Tuned | Seconds, by seed | Mean seconds | Mean tasks |\n|---|---|--:|--:|--:|")
    for method in arguments.methods:
        *_, option, values = METHODS[method]
        best = min(values, key=lambda value: to_target(method, value, TUNING_SEED, arguments.data))
        seconds, tasks = zip(*(to_target(method, best, seed, arguments.data) for seed in SEEDS), strict=True)
        by_seed = ", ".join(f"{value:.0f}" for value in seconds)
        means = f"{statistics.fmean(seconds):.0f} | {statistics.fmean(tasks):.0f}"
        print(f"| {method} | `{option}` {best} | {by_seed} | {means} |", flush=True)


if __name__ == "__main__":
    main()
