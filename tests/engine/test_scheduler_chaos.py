"""Seeded random workflows, on an executor that reorders, repeats and loses work, cancelled and resumed at random."""

import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import fedctl
from fedctl import FLModel
from support import job, read_lines, timeless

SEEDS = range(int(os.environ.get("CHAOS_SEEDS", "25")))
ENDINGS = ("result_received", "task_lost", "task_failed", "task_abandoned")


class Unruly(fedctl.Executor):
    def __init__(self, seed: int = 0, interrupts: float = 0.0, wall_clock: bool = False):
        self.random, self.interrupts, self.wall_clock = random.Random(seed), interrupts, wall_clock
        self.queue, self.delivered = [], []

    def start(self, context):
        self.runtime = fedctl.Runtime(context.workload)
        self.allocator, self.parallelism = self.runtime.allocator, self.random.randint(1, 4)
        return self.runtime.set_up()

    def submit(self, cohort, priority):
        self.queue.append(cohort)

    def wait(self, timeout):
        if self.random.random() < self.interrupts:
            raise KeyboardInterrupt
        assert self.queue or timeout is not None, "the scheduler waits for something that cannot come"
        if not self.queue:
            return []
        cohort = self.queue.pop(self.random.randrange(len(self.queue)))
        outcomes = self.runtime.run(cohort)
        if self.random.random() < 0.2:  # the worker died before it could answer
            self.queue.append(cohort)
            return []
        self.delivered += outcomes
        return [*outcomes, self.random.choice(self.delivered)]

    def wake(self):
        pass

    def close(self, completed):
        pass


class ShapeSensitive:
    """As with the stacked step, a client's bits depend on its cohort's size and on its slot."""

    def __init__(self, cohort_size: int = 1):
        self.cohort_size = cohort_size

    def train_cohort(self, models, clients):
        return [
            self.train(*turn, len(models) + slot / 8) for slot, turn in enumerate(zip(models, clients, strict=True))
        ]

    def train(self, model, client, shape=0):
        client.reseed()
        client.state["turns"] = client.state.get("turns", 0) + 1
        model.params["w"].add_(torch.rand(1) + shape)
        return None if torch.rand(1) < 0.1 else FLModel(params=model.params, meta={"turns": client.state["turns"]})


class Erratic(fedctl.ModelController):
    resumable = True

    def run(self):
        model, rng = self.load_model(), self.rng
        seen = self.state.setdefault("seen", {})
        for number in self.rounds(30):
            count, results = int(rng.integers(6)), []
            targets = [*self.sample_clients(count), *rng.choice(list(self.clients), rng.integers(3)).tolist()]
            options = {"data": model, "targets": targets, "min_responses": int(rng.integers(3))}
            options["timeout"] = float(rng.choice([0, 0.002, 0.01]))
            if rng.random() < 0.3:
                results += self.send_model_and_wait(**options)
            else:
                self.send_model(**options)
            while self.in_flight and (number == 29 or rng.random() < 0.6):
                results.append(self.receive(timeout=rng.choice([None, 0, 0.003])))
            for result in results:
                if result is not None and result.error is None:
                    seen.setdefault(result.client, []).append(result.meta["turns"])
                    model.params = model.params.lerp(result.params, 0.5 / (1 + result.staleness))
            self.save_model(model)
        for turns in seen.values():  # state moves on with each delivered result, and only then
            assert sorted(turns) == list(range(1, len(turns) + 1))


def erratic_job(seed, **executor):
    delays = {"type": "lognormal", "median": 0.003} if seed % 3 else 0.002
    return job(
        seed=seed,
        workflow=Erratic,
        clients={"count": 12, "reply_delay": delays, "dropout": 0.15, "on_error": "skip"},
        trainer={"type": ShapeSensitive, "cohort_size": 1 + seed % 4},
        executor={"type": Unruly, **executor},
    )


def run_to_the_end(spec):
    for attempt in range(1000):
        try:
            return fedctl.resume("out", set={"executor.seed": attempt}) if attempt else fedctl.run(spec, output="out")
        except KeyboardInterrupt:
            pass
    raise AssertionError("resuming makes no progress")


def assert_each_task_ends_once(run):
    """In the run as it stands: what a resume did again replaces what came before."""
    kept = []
    for event in read_lines(Path(run) / "events.jsonl"):
        if event["event"] == "job_resumed":
            ends = [i for i, earlier in enumerate(kept) if earlier["event"] == "round_ended"]
            del kept[ends[event["rounds"] - 1] + 1 if event["rounds"] else 0 :]
        kept.append(event)
    sent = Counter(event["task"] for event in kept if event["event"] == "task_sent")
    assert set(sent.values()) == {1}
    assert Counter(event["task"] for event in kept if event["event"] in ENDINGS) == sent


@pytest.mark.parametrize("seed", SEEDS)
def test_on_the_virtual_clock_nothing_changes_the_result(seed):
    calm = fedctl.run({**erratic_job(seed), "executor": {"type": "local", "workers": 0}})
    stormy = run_to_the_end(erratic_job(seed, interrupts=0.03))
    assert stormy.model.params == calm.model.params
    assert timeless(stormy.history) == timeless(calm.history)
    assert_each_task_ends_once(stormy.path)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_on_the_wall_clock_each_task_ends_once(seed):
    assert_each_task_ends_once(run_to_the_end(erratic_job(seed, interrupts=0.0001, wall_clock=True)).path)
