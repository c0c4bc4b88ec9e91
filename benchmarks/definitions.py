"""The workloads in numbers, and how a driver reports to measure.py. Nothing here imports torch."""

import json
import os
from types import SimpleNamespace

DATA_DIR = os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist")
BATCH, LR = 10, 0.05

# A client holds `samples` consecutive rows of the training set, which is stored
# shuffled, so the split is IID. It makes one pass over them, in order.
WORKLOADS = {
    "device": {"model": "MLP", "clients": 1000, "samples": 60, "per_round": 100, "rounds": 20},
    "classic": {"model": "MLP", "clients": 100, "samples": 600, "per_round": 10, "rounds": 20},
    "cnn": {"model": "LeNet", "clients": 100, "samples": 600, "per_round": 10, "rounds": 10},
    "cyclic": {"model": "MLP", "clients": 8, "samples": 50, "per_round": 8, "rounds": 10},
    "silo": {"model": "Blob", "clients": 4, "samples": 1, "per_round": 4, "rounds": 4},
    "silo-net": {"model": "Blob", "clients": 4, "samples": 1, "per_round": 4, "rounds": 4},
}


def chosen():
    """The workload and options that measure.py chose."""
    options = json.loads(os.environ["BENCH_OPTIONS"])
    s = SimpleNamespace(**{**WORKLOADS[options["workload"]], **options})
    s.per_round = min(s.per_round, s.clients)
    s.silo = s.model == "Blob"
    return s


def record(**fields):
    with open(os.environ["BENCH_RECORD"], "a") as f:
        f.write(json.dumps(fields) + "\n")
