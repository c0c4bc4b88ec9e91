"""Kills controllers and workers at random, and holds each run to the unbroken one. For Linux, and not in the suite.

    PYTHONPATH=tests python tests/resume/soak.py --seed 0 --kills 200

A seed fixes the jobs and each kill's round and delay; where exactly a kill lands is up to the machine.
"""

import argparse
import contextlib
import copy
import itertools
import math
import multiprocessing
import os
import random
import shutil
import signal
import site
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from resume_kit import WORKFLOWS, eventful_job, outcome

import fedctl
import ray_cluster
from deployment import Deployment
from fedctl_plugins.network.commands import client
from support import write_job

HERE = Path(__file__).resolve().parent
KILLS_A_RUN, SECONDS_A_STEP = 6, 100
EXECUTORS = {
    "local": {"type": "local", "workers": 2},
    "gpu": {"type": "gpu", "devices": ["cpu"]},
    "network": None,
    "ray": {"type": "ray", "address": ray_cluster.ADDRESS},
}
NAMES = [*WORKFLOWS, "cross_site"]
# Real sites reply in any order. Under these options the order changes nothing but rounding; a time budget has to go.
UNTIMED = {
    "fedavg": {"type": "fedavg", "num_clients": 2, "server_optimizer": "momentum"},
    "fedasync": {"type": "fedasync", "concurrency": 1},
    "fedbuff": {"type": "fedbuff", "min_received_num": 3, "broadcast_manner": "after_aggregating"},
    "fedbuff-time-up": {"type": "fedbuff", "concurrency": 1, "min_received_num": 2, "server_optimizer": "momentum"},
    "fedcrdt": {"type": "fedcrdt", "round_end_fraction": 1.0},
    "gossip": {"type": "gossip", "sync_freq": 0},
}


def job(name, executor, rng):
    spec = copy.deepcopy(eventful_job(name if name in WORKFLOWS else "fedavg"))
    if name == "cross_site":
        spec |= {"workflow": {"type": name}, "data": {"type": "digits", "holdout": 0.2}, "clients": {"count": 4}}
    if executor == "network":
        spec |= {"clients": {"count": 3}, "workflow": UNTIMED.get(name, {"type": spec["workflow"]["type"]})}
    spec["workflow"] = {**spec["workflow"], "num_rounds": 200 if name == "fedasync" else 50}
    spec["checkpoint"]["every_seconds"] = rng.choice([0, 0, 0.02])
    return spec | {"seed": rng.randrange(1000), "executor": EXECUTORS[executor]}


def descendants(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield from (child, *descendants(child))


class Run:
    """A job's processes. They are forked, which spares each an import of torch."""

    def __init__(self, spec, executor, folder):
        self.executor, self.folder, self.output, self.roll = executor, folder, folder / "run", folder / "roll"
        self.roll.mkdir(parents=True)
        shutil.copy(HERE / "soak_parts.py", folder)
        spec = {**spec, "model": {"type": "soak_parts:net", "roll": str(self.roll)}}
        self.controller, self.sites = None, {}
        if executor == "network":
            deployment = Deployment(spec, folder, workers=0, reconnect_timeout=SECONDS_A_STEP, share_data=True)
            self.job, self.sites = deployment.job, {deployment.kits / name: None for name in deployment.names}
        else:
            self.job = write_job(spec, folder / "job.json")

    def _fork(self, function, *arguments):
        def logged():
            log = os.open(self.folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            for stream in (1, 2):
                os.dup2(log, stream)
            function(*arguments)

        process = multiprocessing.get_context("fork").Process(target=logged)
        process.start()
        return process

    def start(self):
        for signature in self.roll.iterdir():
            signature.unlink()
        if (self.output / "job.json").exists():
            self.controller = self._fork(fedctl.resume, self.output)
        else:  # the run had not begun
            self.controller = self._fork(fedctl.run, self.job, self.output)
        self._start_sites()

    def _start_sites(self):
        for kit, process in self.sites.items():
            if process is None or not process.is_alive():
                self.sites[kit] = self._fork(client, self.job, kit)

    def rounds(self):
        history = self.output / "history.jsonl"
        return history.read_bytes().count(b"\n") if history.exists() else 0

    def reach(self, rounds, or_seconds=math.inf):
        """False if the job has ended."""
        start = time.monotonic()
        while self.controller.is_alive() and self.rounds() < rounds and time.monotonic() < start + or_seconds:
            assert time.monotonic() < start + SECONDS_A_STEP, f"stuck after {self.rounds()} rounds"
            time.sleep(0.002)
        assert not self.controller.exitcode, (self.folder / "log").read_text()[-3000:]
        return self.controller.is_alive()

    def kill_controller(self):
        self.controller.kill()
        self.controller.join()
        was_killed = self.controller.exitcode == -signal.SIGKILL
        if was_killed:
            self.start()
        return was_killed

    def kill_worker(self, rng):
        if self.sites:
            (victim := rng.choice(list(self.sites.values()))).kill()
            victim.join()
            self._start_sites()
            return victim.exitcode == -signal.SIGKILL
        signed = [int(signature.name) for signature in self.roll.iterdir()]
        pids = signed if self.executor == "ray" else descendants(self.controller.pid)
        with contextlib.suppress(IndexError, OSError):
            os.kill(rng.choice([pid for pid in sorted(pids) if is_running(pid)]), signal.SIGKILL)
            return True
        return False

    def finish(self):
        self.reach(sys.maxsize)
        return outcome(self.output)

    def close(self):
        for process in filter(None, [self.controller, *self.sites.values()]):
            process.kill()
            process.join()


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def break_often(run, rounds, resumable, count, rng):
    kills = Counter()
    for target in sorted(rng.sample(range(1, rounds), count)):
        is_controller, delay = resumable and rng.random() < 0.5, rng.uniform(0, 0.015)
        while_starting = rng.uniform(0, 2) if is_controller and rng.random() < 0.2 else math.inf
        if not run.reach(max(target, run.rounds() + 1), while_starting):
            break
        time.sleep(delay)
        kills["controller" if is_controller else "worker"] += (
            run.kill_controller() if is_controller else run.kill_worker(rng)
        )
    return kills


def assert_alike(broken, unbroken, exactly):
    assert broken.keys() == unbroken.keys()
    if exactly:
        assert not (differing := [key for key in unbroken if broken[key] != unbroken[key]]), f"differs: {differing}"
        return
    assert broken.pop("summary")["tasks"] == unbroken.pop("summary")["tasks"]
    for line, expected in zip(broken.pop("history"), unbroken.pop("history"), strict=True):
        assert line["round"] == expected["round"]
        for name, value in expected["metrics"].items():
            if isinstance(value, float):  # an accuracy moves by a whole example
                np.testing.assert_allclose(line["metrics"][name], value, atol=0.02 if "accuracy" in name else 1e-4)
    for key in unbroken:
        np.testing.assert_allclose(*(np.frombuffer(run[key], np.float32) for run in (broken, unbroken)), atol=1e-4)


def soak(executor, wanted, seed, first):
    """Returns the counts of kills, runs and faults."""
    import fedctl.jobrun  # noqa: F401
    import fedctl_plugins.supervised.trainer  # noqa: F401

    totals = Counter()
    for number in itertools.count(first):
        if (left := wanted - totals["controller"] - totals["worker"]) <= 0 or totals["faults"] >= 3:
            return totals
        name, rng = NAMES[number % len(NAMES)], random.Random(f"{seed} {executor} {number}")
        spec, folder, kills, results = job(name, executor, rng), Path(tempfile.mkdtemp(prefix="soak")), Counter(), []
        try:
            for label, count in (("unbroken", 0), ("broken", min(left, KILLS_A_RUN))):
                with contextlib.closing(Run(spec, executor, folder / label)) as run:
                    run.start()
                    kills = break_often(run, spec["workflow"]["num_rounds"], name in WORKFLOWS, count, rng)
                    results.append(run.finish())
            assert_alike(*results, exactly=executor != "network")
            shutil.rmtree(folder)
            verdict = "same"
        except AssertionError as error:
            verdict, totals["faults"] = f"FAULT, kept in {folder}: {error}", totals["faults"] + 1
        totals.update(kills, runs=1)
        print(f"{executor} {number} {name}: {dict(kills)} {verdict}", flush=True)


def soak_ray(*arguments):
    with ray_cluster.isolated_cluster() as cluster:
        cluster.call(site.addsitedir, str(HERE))
        return cluster.call(soak, "ray", *arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200, help="in all, shared evenly among the executors")
    parser.add_argument("--executors", nargs="+", choices=EXECUTORS, default=list(EXECUTORS))
    parser.add_argument("--first", type=int, default=0, help="the number of the first run, to repeat or carry on")
    options = parser.parse_args()
    share, faults = (-(-options.kills // len(options.executors)), options.seed, options.first), 0
    for executor in options.executors:
        totals = soak_ray(*share) if executor == "ray" else soak(executor, *share)
        print(f"{executor}: {dict(totals)}", flush=True)
        faults += totals["faults"]
    sys.exit(bool(faults))
