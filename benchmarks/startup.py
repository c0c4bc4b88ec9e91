"""Times what comes before a job's first round: commands, the engine, reading tables and sharing data out."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import torch
from torch.utils.data import TensorDataset

import fedctl
from fedctl.data import FederatedData
from fedctl_plugins.data.table import table

TINY = {
    "workflow": {"type": "fedavg", "num_rounds": 2},
    "clients": {"count": 4},
    "model": {"type": "mlp", "sizes": [64, 32, 10]},
    "data": "digits",
}
TWO_RUNS = """
import sys, time, fedctl
for output in "ab":
    start = time.perf_counter()
    fedctl.run("job.json", output)
    print(time.perf_counter() - start)
"""


def seconds(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def commands(scratch):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=scratch, check=True, capture_output=True).stdout

    (scratch / "job.json").write_text(json.dumps(TINY))
    yield "`import torch` alone", seconds(python, "-c", "import os, torch; os._exit(0)")
    for command in ("run job.json", "validate job.json", "list", "schema"):
        yield f"`fedctl {command}`", seconds(python, "-m", "fedctl", *command.split())
    for label, line in zip(("First", "Second"), python("-c", TWO_RUNS).split(), strict=True):
        yield f"{label} `fedctl.run` in a process", float(line)


def engine(scratch):
    with fedctl.Engine(scratch) as host:
        host.submit(TINY).result()
        start = time.perf_counter()
        job = host.submit(TINY)
        next(job.events())
        yield "`Engine.submit` to the first event", time.perf_counter() - start
        job.result()
        yield "`Engine.submit` to the result", time.perf_counter() - start
        yield "20 jobs submitted together", seconds(lambda: [j.result() for j in list(map(host.submit, [TINY] * 20))])
    with fedctl.Engine(scratch, keep_warm=True) as host:
        host.submit(TINY).result()
        yield "`Engine.submit` to the result, with `keep_warm`", seconds(lambda: host.submit(TINY).result())


def tables(scratch):
    for rows, columns in ((10_000, 10), (100_000, 10), (1_000_000, 10), (10_000, 100), (10_000, 1000)):
        cells = ", ".join(f"round(random() * 100, 3) AS c{i}" for i in range(columns - 1))
        for suffix in ("csv", "parquet"):
            path = scratch / f"table.{suffix}"
            duckdb.sql(f"COPY (SELECT {cells}, range % 3 AS label FROM range({rows})) TO '{path}'")
            yield f"{rows:,} rows of {columns:,} columns, {suffix}", seconds(table, path, "label")


def partitions(scratch):
    for clients in (1000, 100_000, 1_000_000):
        labels = torch.from_numpy(np.random.default_rng(0).integers(100, size=10 * clients))
        for partition in ("iid", "dirichlet", "shards", "quantity"):
            data = {"type": lambda labels=labels: TensorDataset(labels, labels), "partition": partition}
            plan = fedctl.make_plan({**TINY, "clients": {"count": clients}, "data": data})
            yield f"{clients:,} clients, 10 examples each, `{partition}`", seconds(FederatedData, plan.workload)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (commands, engine, tables, partitions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    chosen = parser.parse_args().groups
    print("| Case | Seconds |\n|---|--:|")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            for case, taken in groups[name](Path(folder)):
                print(f"| {case} | {taken:.3f} |", flush=True)
