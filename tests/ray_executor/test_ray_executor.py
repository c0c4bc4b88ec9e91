"""Every job here runs on a real two-node cluster, whose nodes cannot see the job's folder."""

import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch
from torch import nn

import fedctl
import ray_cluster
from support import digits_job, events, job, timeless, trainer, wait_until, workflow, write_job

RAY = {"type": "ray", "address": ray_cluster.ADDRESS}


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.isolated_cluster() as cluster:
        yield cluster


@pytest.fixture
def host_folder(cluster, monkeypatch):
    folder = cluster.host_folder / f"a jöb {uuid.uuid4().hex}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


def actors_alive():
    from ray._private import state

    return [actor for actor in state.actors().values() if actor["State"] != "DEAD"]


OWN_TRAINER = """
import os, pathlib, time, ray
from parts.step import STEP

def load(table: pathlib.Path):
    return [table.read_text()] * 4

class Trainer:
    def __init__(self, table: pathlib.Path, meeting: pathlib.Path):
        self.scale, self.meeting = float(table.read_text()), meeting

    def train(self, model, client):
        import late
        (self.meeting / str(os.getpid())).touch()
        while len(os.listdir(self.meeting)) < 2:  # or the first actor to start could do the whole job
            time.sleep(0.01)
        client.state["turns"] = client.state.get("turns", 0) + 1
        client.log(f"{ray.get_runtime_context().get_node_id()} {os.getpid()} {__file__}")
        model.params["0.bias"] += STEP * late.FACTOR * self.scale * client.state["turns"]
        return model
"""


def test_the_jobs_modules_and_files_reach_both_nodes_and_the_host_is_left_alone(cluster, host_folder, tmp_path):
    Path("parts").mkdir()
    files = {"mine.py": OWN_TRAINER, "parts/step.py": "STEP = 2", "late.py": "FACTOR = 3", "scale.txt": "0.5"}
    files["nets.py"] = "import torch\ndef net():\n    return torch.nn.Sequential(torch.nn.LayerNorm(1))"
    for name, text in files.items():
        Path(name).write_text(text)
    spec = job(
        workflow={"type": "fedavg", "num_rounds": 3},
        clients={"count": 4},
        model="nets:net",
        data={"type": "mine:load", "table": "scale.txt"},
        trainer={"type": "mine:Trainer", "table": "scale.txt", "meeting": str(tmp_path)},
        executor={**RAY, "files": ["*.txt"]},
    )

    def run_and_look(path):
        import logging

        def host():
            return signal.getsignal(signal.SIGTERM), logging.root.handlers[:], sys.path[:], os.getcwd(), sys.excepthook

        import ray

        before, environment = host(), dict(os.environ)
        result = fedctl.run(path)
        assert host() == before
        assert dict(os.environ) == environment
        assert not ray.is_initialized()
        return result

    result = cluster.call(run_and_look, write_job(spec))
    assert result.model.params["0.bias"].item() == 3 * (1 + 2 + 3)
    places = {tuple(event["message"].split(" ", 2)) for event in events(result.path, "log")}
    assert len(places) == len({node for node, _, _ in places}) == 2  # one long-lived actor on each node
    assert not any(source.startswith(str(host_folder)) for _, _, source in places)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(1 << 20), requires_grad=False)
        self.adapter = nn.Parameter(torch.zeros(1 << 16, dtype=torch.bfloat16))
        self.tied = self.adapter
        self.register_buffer("count", torch.tensor(0))


def test_a_model_is_put_once_per_version_on_the_hosts_own_connection(cluster):
    def train(model, client):
        model.params["adapter"] += 1  # must not write to the object that the other clients read
        model.params["count"] += 1
        model.extras = {"twice": model.extras["given"] * 2}
        return model

    def run(self):
        model = self.load_model()
        for _ in self.rounds(3):
            model.extras = {"given": torch.ones(2)}
            results = self.send_model_and_wait(data=model)
            assert [result.extras["twice"].tolist() for result in results] == [[2, 2]] * 6
            assert all(result.params == results[0].params for result in results)
            assert results[0].params.fixed_version == model.params.fixed_version
            model.params = results[0].params
            self.save_model(model)

    def run_connected(spec):
        import ray

        sizes, put = [], ray.put
        with ray.init(ray_cluster.ADDRESS), pytest.MonkeyPatch.context() as patch:
            patch.setattr(ray, "put", lambda value: sizes.append(getattr(value, "nbytes", 0)) or put(value))
            result = fedctl.run(spec)
            assert ray.is_initialized()
            wait_until(lambda: not actors_alive())
            with pytest.raises(fedctl.JobError, match=r"this process is connected to 127\.0\.0\.1:6379"):
                fedctl.run({**spec, "executor": {"type": "ray", "address": "127.0.0.1:6380"}})
        return result, [size for size in sizes if size]

    spec = job(workflow=workflow(run), clients={"count": 6}, model=Adapted, trainer=trainer(train), executor="ray")
    result, sizes = cluster.call(run_connected, spec)
    adapter = (2 << 16) + 8
    assert sorted(sizes) == [adapter, adapter, adapter, 4 << 20]
    assert result.model.params["tied"].unique().tolist() == [3]
    assert result.model.params["count"].item() == 3


def test_a_lost_actors_tasks_run_again_to_the_same_bits(cluster, tmp_path):
    def train(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        model.params["w"] += torch.rand(1) * client.state["turns"]
        if (model.current_round, client.index) == (1, 2) and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return model

    spec = job(clients={"count": 4}, trainer=trainer(train))
    unbroken = fedctl.run(spec)
    (tmp_path / "armed").touch()
    result = cluster.call(fedctl.run, {**spec, "executor": RAY})
    assert len(events(result.path, "worker_lost")) == 1
    assert len(events(result.path, "result_received")) == 20
    assert result.model.params == unbroken.model.params
    assert timeless(result.history) == timeless(unbroken.history)


def test_a_trainers_error_comes_back_with_its_traceback(cluster):
    spec = job(trainer=trainer(lambda model, client: 1 / client.index and model), executor=RAY)
    with pytest.raises(fedctl.JobError, match=r"(?s)site-1 failed in round 0.*Traceback.*ZeroDivisionError"):
        cluster.call(fedctl.run, spec)


def test_interrupting_a_stuck_job_ends_its_actors(cluster, tmp_path):
    def train(model, client):
        (tmp_path / "stuck").touch()
        time.sleep(600)

    def run_and_interrupt(spec):
        import ray

        def interrupt():
            wait_until((tmp_path / "stuck").exists)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        with ray.init(ray_cluster.ADDRESS):
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                fedctl.run(spec)
            wait_until(lambda: not actors_alive())

    cluster.call(run_and_interrupt, job(trainer=trainer(train), executor={**RAY, "workers": 1}))


COUNTING_SCRIPT = """
import fedctl.client as flare
from step import STEP

turns = 0
while flare.is_running():
    turns += STEP
    flare.send(flare.FLModel(params={"w": flare.receive().params["w"] + turns}))
"""


def test_a_script_keeps_each_clients_variables(cluster, host_folder):
    Path("train.py").write_text(COUNTING_SCRIPT)
    Path("step.py").write_text("STEP = 1")
    spec = job(clients={"count": 4}, trainer={"type": "script", "path": "train.py"}, executor=RAY)
    assert cluster.call(fedctl.run, spec).model.params["w"].item() == 1 + 2 + 3 + 4 + 5


def test_workers_change_no_bit_of_stacked_training(cluster):
    one, two = (cluster.call(fedctl.run, digits_job(executor={**RAY, "workers": n})) for n in (1, 2))
    assert one.model.params == two.model.params
    assert timeless(one.history) == timeless(two.history)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"address": "127.0.0.1:9"}, fedctl.JobError, "cannot join a Ray cluster at '127.0.0.1:9'"),
        ({"gpus_per_worker": 1}, fedctl.SpecError, "no node of the cluster has a CPU and a GPU"),
        ({"gpus_per_worker": 1, "workers": 1, "placement_timeout": 0.5}, fedctl.JobError, "no room for a worker"),
        ({"files": ["*.npz"]}, fedctl.SpecError, r"executor\.files: '\*\.npz' matches nothing"),
    ],
)
def test_what_cannot_run_fails_and_says_why(cluster, options, error, message):
    with pytest.raises(error, match=message):
        cluster.call(fedctl.run, job(executor={**RAY, **options}))


def test_the_environment_cannot_make_it_start_a_cluster(cluster):
    def run(spec):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_ADDRESS", "local")
            fedctl.run(spec)

    with pytest.raises(fedctl.JobError, match="never starts one"):
        cluster.call(run, job(executor="ray"))


def test_bad_options_are_refused_before_ray_is_touched():
    with pytest.raises(fedctl.SpecError) as refusal:
        fedctl.make_plan(job(executor={"type": "ray", "address": "local", "files": ["../*"], "gpus_per_worker": 2}))
    paths = {problem.path for problem in refusal.value.errors}
    assert paths == {"executor.address", "executor.files", "executor.gpus_per_worker"}


def test_an_untrusted_spec_needs_permission_for_ray():
    with pytest.raises(fedctl.SpecError, match="opens connections"):
        fedctl.make_plan(job(executor="ray"), policy=fedctl.Policy(trusted=False))


def test_losing_a_whole_node_costs_no_result(cluster, tmp_path):
    """Last, since it leaves the cluster with one node."""

    def train(model, client):
        import psutil
        import ray

        is_head = "node:__internal_head__" in own_node(ray)["Resources"]
        (tmp_path / f"head {is_head}").touch()
        while not (tmp_path / f"head {not is_head}").exists():  # or the job could end before both had joined
            time.sleep(0.01)
        if model.current_round >= 1 and not is_head:
            psutil.Process(int(os.environ["RAY_RAYLET_PID"])).kill()
            os.kill(os.getpid(), signal.SIGKILL)
        model.params["w"] += 1
        return model

    def own_node(ray):
        return next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())

    result = cluster.call(fedctl.run, job(clients={"count": 4}, trainer=trainer(train), executor=RAY))
    assert events(result.path, "worker_lost")
    assert len(events(result.path, "result_received")) == 20
    assert result.model.params["w"].item() == 5
