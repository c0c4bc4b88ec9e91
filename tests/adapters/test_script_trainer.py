import gc
import os
import re
import sys
import threading
from pathlib import Path

import pytest
import torch

import fedctl
import fedctl.client as flare
from support import digits_job, events, job, timeless, wait_until, workflow

COUNTING = """
import sys
import fedctl.client as flare
import tally

flare.init()
turns = 0
while flare.is_running():
    model = flare.receive()
    turns += 1
    tally.seen.append(flare.get_site_name())
    assert tally.seen == [flare.get_site_name()] * turns
    flare.send(flare.FLModel(params={"w": model.params["w"] + turns}, metrics={"turns": turns}))
with open(f"{flare.get_site_name()}.txt", "w") as file:
    file.write(str(turns))
"""

# In the shape of a FLARE example: its own network, optimiser and loader, all made before the loop.
TRAINING = """
import argparse
import torch
from torch.utils.data import DataLoader
import fedctl.client as flare
from net import Net

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=parser.parse_args().lr, momentum=0.9)
    flare.init()
    loader = DataLoader(flare.get_client().data, batch_size=32, shuffle=True)
    while flare.is_running():
        net.load_state_dict(flare.receive().params)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
        flare.send(flare.FLModel(params=net.cpu().state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(loader)}))

if __name__ == "__main__":
    main()
"""
NET = """
from torch import nn
def Net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
"""  # noqa: E501


def script(text, **options):
    Path("train.py").write_text(text if "import fedctl" in text else f"import fedctl.client as flare\n{text}")
    Path("tally.py").write_text("seen = []")
    return {"type": "script", "path": "train.py", **options}


def rounds(count, **options):
    return {"type": "fedavg", "num_rounds": count, **options}


def turns_taken():
    return {path.stem: int(path.read_text()) for path in Path().glob("site-*.txt")}


@pytest.mark.parametrize("workers", [0, 3])
def test_each_client_has_its_own_variables_and_modules_and_runs_to_its_end(workers):
    result = fedctl.run(job(workers, workflow=rounds(4), clients={"count": 5}, trainer=script(COUNTING)))
    assert result.model.params["w"].item() == 1 + 2 + 3 + 4
    assert turns_taken() == {f"site-{n}": 4 for n in range(1, 6)}


def test_a_training_script_learns_and_gives_the_same_bits_on_any_number_of_workers():
    Path("net.py").write_text(NET)
    sections = {"workflow": rounds(6, num_clients=3), "model": "net:Net", "data": "digits"}
    sections["trainer"] = script(TRAINING, args="--lr 0.05")
    inline, pooled = (fedctl.run(digits_job(workers, **sections)) for workers in (0, 2))
    assert inline.metrics["test_accuracy"] > 0.85
    assert inline.model.params == pooled.model.params
    assert timeless(inline.history) == timeless(pooled.history)


def test_turns_that_miss_a_quorum_are_taken_whatever_the_timing():
    clients = {"count": 6, "reply_delay": {"type": "lognormal", "median": 5, "sigma": 1}}
    outcomes = []
    for workers in (0, 3):
        spec = job(workers, workflow=rounds(8, min_responses=2), clients=clients, trainer=script(COUNTING))
        outcomes.append((fedctl.run(spec).model.params["w"].item(), turns_taken()))
    assert outcomes == [(sum(range(1, 9)), {f"site-{n}": 8 for n in range(1, 7)})] * 2


def test_without_keep_alive_every_turn_starts_from_the_top():
    result = fedctl.run(job(workflow=rounds(4), trainer=script(COUNTING, keep_alive=False)))
    assert result.model.params["w"].item() == 4
    assert not events(result.path, "log")


def test_a_script_that_answers_once_and_exits_is_started_again():
    text = "model = flare.receive()\nmodel.params['w'] += 1\nflare.send(model)\nraise SystemExit(0)"
    result = fedctl.run(job(workflow=rounds(3), trainer=script(text)))
    assert result.model.params["w"].item() == 3
    assert not events(result.path, "log")


def test_a_resume_keeps_client_state_and_says_that_variables_start_afresh():
    text = """
import os, torch
offset, variable = torch.rand(1), 0
while flare.is_running():
    model, state = flare.receive(), flare.get_client().state
    assert not (model.current_round == 2 and os.path.exists("armed"))
    state["turns"], variable = state.get("turns", 0) + 1, variable + 1
    model.params["w"] += state["turns"] * torch.rand(1) + offset
    model.metrics = {"variable": variable}
    flare.send(model)
"""
    spec = job(workflow=rounds(4), trainer=script(text), model="support:Tensors", checkpoint={"every_seconds": 0})
    unbroken = fedctl.run(spec)
    Path("armed").touch()
    with pytest.raises(fedctl.JobError, match="AssertionError"):
        fedctl.run(spec, output="broken")
    Path("armed").unlink()
    resumed = fedctl.resume("broken")
    assert resumed.model.params == unbroken.model.params
    assert [line["metrics"]["variable"] for line in resumed.history] == [1, 2, 1, 2]
    warned = [event["client"] for event in events("broken", "log") if "starts afresh" in event["message"]]
    assert warned == ["site-1", "site-2"]


def test_the_rest_of_the_api():
    text = """
import sys
flare.init()
assert flare.get_task_name() is None
while flare.is_running():
    model = flare.receive()
    assert flare.is_running() and flare.receive(timeout=1) is model
    flare.log("seen", model.meta["n"], flare.AnalyticsDataType.SCALAR, step=3)
    kinds = [flare.is_train(), flare.is_evaluate(), flare.is_submit_model()]
    meta = {"task": flare.get_task_name(), "kinds": kinds, "argv": sys.argv[1:], **flare.system_info()}
    change = {"w": model.params["w"] * 0 + 2}
    reply = flare.FLModel(flare.ParamsType.DIFF, change, meta=meta)
    keep = flare.is_train()
    flare.send(reply, clear_cache=not keep)
    change["w"] += 100
    assert (reply.params is not None) == (model.params is not None) == keep
    if flare.get_task_name() == "_last":
        flare.shutdown()
assert flare.receive() is None
"""
    replies = {}

    def run(self):
        model = fedctl.FLModel(params={"w": torch.ones(1)}, meta={"n": 7})
        for name in ("train", "validate", "evaluate", "submit_model", "_last"):
            [replies[name]] = self.send_model_and_wait(name, model, ["site-2"])

    clients = {"count": 2, "config": {"site-2": {"trainer": {"args": "--name 'a b'"}}}}
    result = fedctl.run(job(name="demo", workflow=workflow(run), clients=clients, trainer=script(text)))
    assert [reply.meta["kinds"].index(True) for reply in list(replies.values())[:4]] == [0, 1, 1, 2]
    for name, reply in replies.items():
        assert reply.params["w"].item() == 3
        expected = {"task": name, "argv": ["--name", "a b"], "site_name": "site-2", "job_id": "demo"}
        assert reply.meta.items() >= expected.items()
    logged = [event["message"] for event in events(result.path, "log") if event["level"] == "info"]
    assert logged == ["seen=7 step=3"] * 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flare.receive()\n1 / 0", r'train.py", line 3.*ZeroDivisionError'),
        ("flare.receive()", "ended without sending a result for the task 'train'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit: 2"),
        ("flare.send(flare.FLModel(metrics={}))", "call receive"),
        ("flare.receive()\nflare.send(flare.FLModel())", "neither params nor metrics"),
        ("flare.receive()\nflare.send(flare.FLModel(params={'v': [0.0]}))", "unexpected key 'v'"),
        ("while flare.is_running():\n    flare.send(flare.receive())\n1 / 0", "after its last task.*ZeroDivision"),
    ],
)
def test_a_faulty_script_fails_the_job_by_name(text, message):
    with pytest.raises(fedctl.JobError, match=f"(?s)site-1 failed.*{message}"):
        fedctl.run(job(trainer=script(text)))


def test_a_loop_that_never_asks_whether_the_job_is_over_still_ends():
    text = "while True:\n    if model := flare.receive(timeout=5):\n        flare.send(model)"
    assert len(fedctl.run(job(trainer=script(text))).history) == 5


def test_a_failed_job_leaves_no_script_waiting_and_the_host_as_it_was():
    def host():
        modules = [name for name in sys.modules if name.startswith("_fedctl_job_")]
        return sys.argv, sys.modules["__main__"], os.getcwd(), threading.active_count(), modules

    def run(self):
        self.send_model_and_wait(data=self.load_model())
        raise ValueError("the workflow's own fault")

    gc.collect()
    before = host()
    with pytest.raises(fedctl.JobError):
        fedctl.run(job(workflow=workflow(run), trainer=script(COUNTING)))
    gc.collect()
    wait_until(lambda: host() == before)
    assert turns_taken() == {}


def test_outside_a_job_the_api_says_how_to_run_the_script():
    with pytest.raises(RuntimeError, match='"type": "script"'):
        flare.init()


@pytest.mark.parametrize("trainer", [{"type": "script", "path": "train.py"}, {"type": "flower", "client": "train:x"}])
def test_an_untrusted_spec_cannot_name_code(trainer):
    script(COUNTING)
    with pytest.raises(fedctl.SpecError, match="trainer.type.*code"):  # noqa: RUF043
        fedctl.make_plan(job(trainer=trainer), policy=fedctl.Policy(trusted=False))


def test_the_documented_script_learns():
    page = (Path(__file__).parents[2] / "docs" / "existing-code.md").read_text()
    for language, file in (("python", "train.py"), ("json", "job.json")):
        Path(file).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    assert fedctl.run("job.json", set={"executor.workers": 0}).metrics["test_accuracy"] > 0.85


def test_ctrl_c_reaches_a_script_that_runs_in_the_caller():
    text = """
import pathlib, signal, threading, time
flare.receive()
try:
    time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    while True:
        time.sleep(0.01)
finally:
    pathlib.Path("unwound").touch()
"""
    with pytest.raises(KeyboardInterrupt):
        fedctl.run(job(trainer=script(text)))
    wait_until(Path("unwound").exists)


def test_a_lost_workers_clients_move_on_with_their_state():
    text = """
import os, signal
while flare.is_running():
    model, state = flare.receive(), flare.get_client().state
    if (model.current_round, flare.get_site_name()) == (2, "site-1") and os.path.exists("armed"):
        os.remove("armed")
        os.kill(os.getpid(), signal.SIGKILL)
    state["turns"] = state.get("turns", 0) + 1
    flare.send(flare.FLModel(params={"w": model.params["w"] + state["turns"]}))
"""
    Path("armed").touch()
    result = fedctl.run(job(2, clients={"count": 4}, trainer=script(text)))
    assert result.model.params["w"].item() == 1 + 2 + 3 + 4 + 5
    assert "site-1" in [event["client"] for event in events(result.path, "log") if "starts afresh" in event["message"]]
