import json
import os
import pickle
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from resume_kit import WORKFLOWS, InterruptAfter, checkpoints, contents, interrupted, outcome, toy_job

import fedctl
from fedctl import checkpoint
from support import events, read_lines


@pytest.fixture
def expected():
    return outcome(fedctl.run(toy_job(), "unbroken").path)


def resumed_from(run):
    return events(run, "job_resumed")[-1]["rounds"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "flipped": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("after", "restart"), [(5, 4), (1, 0)])
def test_a_damaged_newest_checkpoint_is_passed_over_with_a_warning(expected, damage, after, restart):
    run = interrupted(toy_job(), "run", after)
    DAMAGE[damage](checkpoints(run)[-1])
    fedctl.resume(run)
    assert (outcome(run), resumed_from(run)) == (expected, restart)
    assert any("not a whole checkpoint" in event["message"] for event in events(run, "log"))


def test_a_checkpoint_that_the_history_does_not_reach_is_passed_over(expected):
    run = interrupted(toy_job(), "run", 5)
    for name in ("history.jsonl", "events.jsonl"):
        DAMAGE["truncated"](run / name)
    fedctl.resume(run)
    assert (outcome(run), resumed_from(run)) == (expected, 4)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone():
    run = interrupted(toy_job(), "run", 5)
    for path in checkpoints(run):
        flip_a_bit(path)
    before = contents(run)
    with pytest.raises(fedctl.SpecError, match="checksum is wrong"):
        fedctl.resume(run)
    assert contents(run) == before


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("dump", [lambda value, path: path.write_bytes(pickle.dumps(value)), torch.save])
def test_a_pickle_is_refused_unread(dump):
    [path] = checkpoints(interrupted(toy_job(), "run", 1))
    dump(MakesAFolder(), path)
    with pytest.raises(fedctl.SpecError, match="not a whole checkpoint"):
        fedctl.resume("run")
    assert not Path("unpickled").exists()


def test_a_later_format_is_refused():
    newest = checkpoints(interrupted(toy_job(), "run", 3))[-1]
    safetensors.torch.save_file({}, newest, {"format_version": "2"})
    with pytest.raises(fedctl.SpecError, match="has format 2"):
        fedctl.resume("run")


def test_a_full_disk_fails_the_job_and_keeps_the_last_whole_checkpoint():
    spec, limits = toy_job(model={"type": "mlp", "sizes": [200, 200]}), resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk:
        @fedctl.hookimpl
        def on_event(self, event):
            if event.type == "checkpoint_written" and event.data["rounds"] == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # room for a model, but no checkpoint

    try:
        with pytest.raises(fedctl.JobError, match="cannot write"):
            fedctl.run(spec, "run", plugins=[FillsTheDisk()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("run").rglob(".partial"))
    fedctl.resume("run")
    assert (outcome("run"), resumed_from("run")) == (outcome(fedctl.run(spec, "unbroken").path), 3)


@pytest.mark.parametrize(
    "change",
    [
        {"workflow.type": "fedavg"},
        {"workflow.min_received_num": 3},
        {"model.sizes": [2, 3]},
        {"seed": 1},
        {"clients.count": 7},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_job_is_refused_and_the_run_left_alone(change):
    before = contents(interrupted(toy_job(), "run", 3))
    with pytest.raises(fedctl.SpecError, match=f"{next(iter(change))}: cannot change on resume"):
        fedctl.resume("run", change)
    assert contents("run") == before


def test_a_model_whose_code_has_changed_is_refused():
    source = "import torch\ndef net(): return torch.nn.Linear(2, {})"
    Path("nets.py").write_text(source.format(2))
    before = contents(interrupted(toy_job(model="nets:net"), "run", 3))
    Path("nets.py").write_text(source.format(30))
    with pytest.raises(fedctl.SpecError, match="model: cannot change on resume"):
        fedctl.resume("run")
    assert all(path.read_bytes() == before[path] for path in before if path.name != "events.jsonl")


class NotResumable(fedctl.ModelController):
    def run(self):
        self.save_model(self.load_model())


def test_a_workflow_that_has_not_opted_in_is_refused():
    with pytest.raises(fedctl.SpecError, match="resumable = True"):
        fedctl.resume(fedctl.run(toy_job(workflow=NotResumable)).path)


@pytest.mark.parametrize("name", [name for name in WORKFLOWS if name != "scaffold"])
def test_an_extended_run_equals_the_longer_one(name):
    spec = toy_job(workflow=WORKFLOWS[name], clients={**toy_job()["clients"], "count": 9}, checkpoint={})
    fedctl.resume(fedctl.run(spec, "run", {"workflow.num_rounds": 3}).path, {"workflow.num_rounds": 6})
    assert outcome("run") == outcome(fedctl.run(spec, "longer", {"workflow.num_rounds": 6}).path)
    assert json.loads(Path("run/job.json").read_text())["workflow"]["num_rounds"] == 6


def test_resuming_a_finished_run_that_has_been_moved_trains_nothing(expected):
    sent = len(events("unbroken", "task_sent"))
    result = fedctl.resume(shutil.move("unbroken", "elsewhere é"))
    assert (outcome(result.path), len(events(result.path, "task_sent"))) == (expected, sent)
    assert result.model.params == safetensors.torch.load_file(result.path / "model.safetensors")


class Scripted(fedctl.ModelController):
    """Saves the round's number as the model, with a scripted loss and every kind of value that may be stored."""

    resumable = True

    def __init__(self, losses: list[float]):
        super().__init__()
        self.losses = losses

    def run(self):
        model = self.load_model()
        for number in self.rounds(len(self.losses)):
            delta = model.params - model.params
            assert self.state.get("kept", (0, {7: None}, float("inf")))[:3] == (number, {7: None}, float("inf"))
            self.state["kept"] = number + 1, {7: None}, float("inf"), delta, delta.snapshot(), torch.zeros(0)
            model.params["1.bias"].fill_(number)
            model.metrics, model.extras = {"loss": self.losses[number]}, {"draw": torch.tensor(self.rng.random())}
            model.num_samples = np.int64(number)
            model.params["1.weight"].add_(model.extras["draw"])
            self.save_model(model)


@pytest.mark.parametrize(
    ("losses", "goal", "best", "last"),
    [
        ([0.9, 0.5, 0.7, 0.2], {"evaluate": {"best": "loss"}}, 3, 3),
        ([0.9, 0.5, 0.7, 0.8], {"evaluate": {"best": "loss"}}, 1, 3),
        ([0.9, 0.5, 0.7, 0.8], {"stop": {"metric": "loss", "at_most": 0.1}}, 1, 3),
        ([0.9, 0.5, 0.7, 0.1, 0.0], {"stop": {"metric": "loss", "at_most": 0.1}}, 3, 3),
    ],
)
def test_the_best_model_is_kept_beside_the_last_across_a_resume(losses, goal, best, last):
    spec = toy_job(workflow={"type": Scripted, "losses": losses}, **goal)
    fedctl.resume(interrupted(spec, "run", 3))
    fedctl.resume("run")
    kept = [safetensors.torch.load_file(f"run/{name}.safetensors")["1.bias"][0] for name in ("best", "model")]
    assert kept == [best, last]
    assert outcome("run") == outcome(fedctl.run(spec, "unbroken").path)


class Overlapping(fedctl.ModelController):
    """Two loops, a named model, and between rounds: open quorums, timeouts, unread results and queued second tasks."""

    resumable = True

    def run(self):
        model, other = self.load_model(), self.load_model("other")
        for start in (0, 4):
            for _ in self.rounds(4, start):
                while len(self.in_flight) > 4:
                    if (result := self.receive()).error is None:
                        other.params = other.params.lerp(result.params, self.rng.random() / (1 + result.staleness))
                self.send_model(data=other, targets=self.clients[1:], min_responses=3, timeout=4)
                for result in self.send_model_and_wait(data=model, targets=self.clients[:1]):
                    model.params = result.params.lerp(other.params, 0.5)
                self.save_model(other, "other")
                self.save_model(model)


class Trace:
    """A delay with a state of its own."""

    def __init__(self):
        self.state = 0

    def __call__(self, client, rng):
        self.state += 1
        return 1 + self.state * 7 % 5


@pytest.mark.parametrize("after", range(8))
def test_everything_between_rounds_survives(after):
    spec = toy_job(workflow=Overlapping, clients={"count": 6, "reply_delay": Trace, "dropout": 0.1})
    fedctl.resume(interrupted(spec, "run", after))
    assert (outcome("run"), resumed_from("run")) == (outcome(fedctl.run(spec, "unbroken").path), after)


class ShapedByItsCohort:
    """Exaggerates how a client's bits depend on its cohort's size and its slot."""

    cohort_size = 4

    def train_cohort(self, models, clients):
        for slot, model in enumerate(models):
            model.params["1.bias"].add_(len(models) + slot / 8)
        return models


@pytest.mark.parametrize(("after", "workers"), [(1, 0), (70, 0), (130, 3)])
def test_a_task_keeps_its_cohort_and_slot_whatever_the_workers(after, workers):
    workflow, clients = {"type": "fedasync", "num_rounds": 200}, {"count": 60, "reply_delay": "lognormal"}
    spec = toy_job(workflow=workflow, clients=clients, trainer=ShapedByItsCohort, checkpoint={})
    fedctl.resume(interrupted(spec, "run", after), {"executor.workers": workers})
    assert outcome("run") == outcome(fedctl.run(spec, "unbroken").path)


def test_state_that_cannot_be_stored_is_refused_by_key_in_the_first_round():
    class Hoarder(fedctl.ModelController):
        resumable = True

        def run(self):
            for _ in self.rounds(100):
                self.state["seen"] = {"clients": {1}}

    with pytest.raises(fedctl.JobError, match=r"self\.state\['seen'\]\['clients'\] is a set"):
        fedctl.run(toy_job(workflow=Hoarder, checkpoint={}), "run")
    assert len(read_lines("run/history.jsonl")) == 1


def test_disk_use_is_bounded_and_tasks_share_their_model():
    size = 4 * (200 * 200 + 200)
    spec = toy_job(model={"type": "mlp", "sizes": [200, 200]}, clients={"count": 50, "reply_delay": [1] + [1e6] * 49})
    run = interrupted({**spec, "workflow": {"type": "fedasync", "num_rounds": 99}}, "run", 30)
    assert [path.stat().st_size // size for path in checkpoints(run)] == [2, 2]


def writes_on_a_scripted_clock(monkeypatch, rounds, round_seconds, write_seconds):
    clock, writes, write = [0.0], [], checkpoint.Checkpointer._write

    class Ticks:
        @fedctl.hookimpl
        def save_model(self):
            for thread in threading.enumerate():
                if thread.name == "fedctl-checkpoint":
                    thread.join()
            clock[0] += round_seconds

    def write_slowly(self, capture):
        writes.append(clock[0])
        return write(self, capture)._replace(seconds=write_seconds)

    monkeypatch.setattr(
        checkpoint, "time", type("Clock", (), dict.fromkeys(["monotonic", "thread_time"], lambda: clock[0]))
    )
    monkeypatch.setattr(checkpoint.Checkpointer, "_write", write_slowly)
    fedctl.run(toy_job(num_rounds=rounds, checkpoint={}), "run", plugins=[Ticks()])
    return writes


def test_a_slow_disk_stretches_the_interval_to_keep_the_cost_under_5_percent(monkeypatch):
    writes = writes_on_a_scripted_clock(monkeypatch, rounds=600, round_seconds=1, write_seconds=5)
    assert writes[0] >= 30
    assert 0 < 5 * len(writes) / 600 < 0.05


def test_every_round_that_outlasts_the_interval_is_checkpointed(monkeypatch):
    writes_on_a_scripted_clock(monkeypatch, rounds=4, round_seconds=3600, write_seconds=5)
    assert [event["rounds"] for event in events("run", "checkpoint_written")] == [1, 2, 3, 4]


def test_ctrl_c_stores_a_checkpoint_long_before_the_interval(expected):
    with pytest.raises(KeyboardInterrupt):
        fedctl.run(toy_job(checkpoint={"every_seconds": 3600}), "run", plugins=[InterruptAfter(5)])
    fedctl.resume("run")
    assert outcome("run") == expected
    assert resumed_from("run") > 0
