"""Times checkpoints, resume and `fedctl report`, each at one size and at ten times that size.

Every job runs in a forked process of its own, and the memory is what it adds to the peak of that one, the controller.
No trainer here trains, so nothing hides the cost of storing.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import fedctl
from fedctl_plugins.report.page import write_report

EACH_ROUND = {"checkpoint.every_seconds": 0}


class Idle:
    def train(self, model, client):
        return model


class Remembers:
    """Keeps a counter and 16 kB for each client."""

    def train(self, model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        client.state["momentum"] = client.state.get("momentum", torch.zeros(4096)) + 1
        return model


def many_tensors(count: int):
    return torch.nn.ParameterList(torch.zeros(256) for _ in range(count))


def job(clients, per_round, rounds, **sections):
    workflow = {"type": "fedavg", "num_clients": per_round, "num_rounds": rounds}
    model = {"type": "mlp", "sizes": [4, 3]}
    return {"workflow": workflow, "clients": {"count": clients}, "model": model, "trainer": Idle, **sections}


def _measured(function, *arguments):
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def measured(function, *arguments):
    """The seconds that a call takes, and the megabytes that it adds to its process's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def lines(path):
    with path.open() as file:
        yield from map(json.loads, file)


def describe_run(spec, run, settings=None):
    seconds, megabytes = measured(fedctl.run, spec, run, settings)
    ends = [line["elapsed"] for line in lines(run / "history.jsonl")]
    writes = [event["seconds"] for event in lines(run / "events.jsonl") if event["event"] == "checkpoint_written"]
    late = len(ends) // 2
    disk = sum(path.stat().st_size for path in (run / "checkpoint").iterdir())
    return (
        f"{seconds:.1f} s, {(ends[-1] - ends[-1 - late]) / late * 1e3:.2f} ms a round, +{megabytes:.0f} MB; "
        f"checkpoints: {len(writes)}, median {statistics.median(writes) * 1e3:.0f} ms, "
        f"in all {sum(writes) / seconds:.1%} of the run, {disk / 1e6:.1f} MB on disk"
    )


def describe_call(function, *arguments):
    return "{:.2f} s, +{:.0f} MB".format(*measured(function, *arguments))


def resume(run, spec):
    """With no workers to start and no rounds left to run, this times only the reading and restoring."""
    fedctl.resume(run, {"executor.workers": 0, **{key: spec[key] for key in ("trainer", "model")}})


def clients(scratch):
    for count in (1000, 10_000):
        label, spec = f"{count:,} stateful clients", job(count, 100, count // 50, trainer=Remembers)
        yield label, describe_run(spec, run := scratch / str(count))
        yield f"{label}, every round", describe_run(spec, scratch / f"{count}-each", EACH_ROUND)
        yield f"{label}, resume", describe_call(resume, run, spec)


def interval(scratch):
    yield "10,000 stateful clients, past the interval", describe_run(job(10_000, 100, 3000, trainer=Remembers), scratch)


def tensors(scratch):
    for count in (1000, 10_000):
        label, spec = f"{count:,} tensors", job(2, 2, 10, model={"type": many_tensors, "count": count})
        yield f"{label}, every round", describe_run(spec, run := scratch / str(count), EACH_ROUND)
        yield f"{label}, resume", describe_call(resume, run, spec)


def history(scratch):
    for count in (10_000, 100_000):
        label, spec = f"{count:,} rounds", job(100, 1, count, executor={"type": "local", "workers": 0})
        spec["workflow"] = {"type": "fedasync", "num_rounds": count}
        yield label, describe_run(spec, run := scratch / str(count))
        yield f"{label}, resume", describe_call(resume, run, spec)
        yield f"{label}, report", describe_call(write_report, [run], scratch / "report.html")


def reports(scratch):
    measured(fedctl.run, job(100, 10, 200, executor={"type": "local", "workers": 0}), run := scratch / "run")
    runs = [shutil.copytree(run, scratch / str(number)) for number in range(200)]
    for count in (20, 200):
        yield f"{count} runs of 2,000 tasks, report", describe_call(write_report, runs[:count], scratch / "report.html")


if __name__ == "__main__":
    groups = {group.__name__: group for group in (clients, interval, tensors, history, reports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    chosen = parser.parse_args().groups
    print("| Case | Result |\n|---|---|")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            for row in groups[name](Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)
