"""Times fedctl against itself: the engine's cost, each workflow beside FedAvg, jobs that do not stack, and sizes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import fedctl
from compare import measure
from definitions import WORKLOADS
from peer_fedctl import job_for

LOGNORMAL = {"clients.reply_delay": "lognormal"}


def seconds_per_turn(workload, settings):
    """Over the last two thirds of a run, which leaves out start-up and the first use of each shape of step."""
    job = job_for(SimpleNamespace(**WORKLOADS[workload], workload=workload, silo=False))
    with tempfile.TemporaryDirectory() as scratch:
        result = fedctl.run(job, scratch, settings)
        start, end = result.history[len(result.history) // 3]["elapsed"], result.history[-2]["elapsed"]
        events = map(json.loads, (result.path / "events.jsonl").read_text().splitlines())
        return (end - start) / sum(e["event"] == "result_received" and start < e["elapsed"] <= end for e in events)


def engine():
    idle = {"data": None, "trainer": "fedctl_parts:Idle", "model.sizes": [4, 3]}
    rounds = {"workflow.num_rounds": 100}
    for clients in (1000, 1_000_000):
        yield (
            f"Idle task, FedAvg, {clients:,} clients",
            f"{seconds_per_turn('device', {**idle, 'clients.count': clients, **rounds}) * 1e6:.0f} us",
        )
    for name, options in {"fedasync": {"concurrency": 100, "num_rounds": 5000}, "cyclic": {"num_rounds": 1000}}.items():
        yield (
            f"Idle task, {name}",
            f"{seconds_per_turn('device', {**idle, 'workflow': {'type': name, **options}}) * 1e6:.0f} us",
        )
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedctl", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    yield "`fedctl --help`", f"{statistics.median(times):.2f} s"


def workflows():
    for workload, busy, rounds in (("device", 100, 30), ("classic", 10, 40)):
        reference = statistics.mean(seconds_per_turn(workload, {"workflow.num_rounds": rounds}) for _ in range(2))
        fedasync = {"type": "fedasync", "concurrency": busy, "num_rounds": busy * rounds}
        fedbuff = {"type": "fedbuff", "concurrency": busy, "min_received_num": busy // 2, "num_rounds": 2 * rounds}
        fedcrdt = {"type": "fedcrdt", "num_clients": busy, "num_rounds": rounds}
        samples = WORKLOADS[workload]["samples"]
        gossip = {"workflow": {"type": "gossip", "num_rounds": rounds}, "clients.count": busy}
        for label, settings in {
            "fedasync, equal delays": {"workflow": fedasync},
            "fedasync, log-normal delays": {"workflow": fedasync, **LOGNORMAL},
            "fedbuff, log-normal delays": {"workflow": fedbuff, **LOGNORMAL},
            "fedcrdt, log-normal delays": {"workflow": fedcrdt, **LOGNORMAL},
            "gossip": {**gossip, "trainer.steps": samples // 10},
        }.items():
            yield f"{workload}: {label}", f"{reference / seconds_per_turn(workload, settings):.0%} of FedAvg's turns"


def unstacked():
    variants = {"A user's own trainer": "trainer=fedctl_parts:PlainLoop", "`cohort: 1`": "trainer.cohort=1"}
    for workload in ("device", "classic"):
        leads = {label: [] for label in variants}
        for _ in range(3):
            plain = measure("plain", workload)["round_s"]
            for label, setting in variants.items():
                leads[label].append(plain / measure("fedctl", workload, "--set", setting)["round_s"])
        for label, ratios in leads.items():
            yield f"{workload}: {label}", f"{statistics.median(ratios):.2f}x the plain loop"


def sizes():
    for label, tensors, size in (
        ("1 KB", 10, 25),
        ("4 MB", 10, 100_000),
        ("4 MB in 1,000 tensors", 1000, 1000),
        ("4 MB in 10,000 tensors", 10_000, 100),
        ("40 MB", 10, 1_000_000),
        ("400 MB", 10, 10_000_000),
        ("4 GB", 10, 100_000_000),
    ):
        model = json.dumps({"type": "fedctl_parts:Blob", "tensors": tensors, "size": size})
        run = measure(
            "fedctl", "silo", "--clients", "2", "--rounds", "6", "--memory-gb", "22", "--set", f"model={model}"
        )
        yield f"silo with 2 clients, {label}", f"{run['round_s'] * 1e3:,.1f} ms a round, {run['peak_pss_mb']:,} MB"


if __name__ == "__main__":
    groups = {group.__name__: group for group in (engine, workflows, unstacked, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=list(groups))
    for name in parser.parse_args().groups:
        for row in groups[name]():
            print(f"| {' | '.join(row)} |", flush=True)
