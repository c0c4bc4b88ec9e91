"""Worker processes: the same bits on any number, and nothing left behind."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fedctl
from fedctl import FLModel, JobError
from support import FEDCTL, digits_job, events, job, timeless, trainer, wait_until, workflow, write_job


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(), nn.Linear(16, 10))


def noisy_step(model, client):
    time.sleep(random.SystemRandom().random() / 200)
    module, (images, labels) = client.module, client.data.tensors
    nn.functional.cross_entropy(module(images), labels).backward()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter -= (random.random() + np.random.rand()) / 10 * parameter.grad
    return FLModel(params=module.state_dict())


@pytest.mark.parametrize(
    "sections",
    [
        {"workflow": {"type": "fedavg", "num_clients": 15, "min_responses": 12}},
        {"workflow": {"type": "fedasync", "num_rounds": 60, "concurrency": 12}, "model": with_dropout},
        {"workflow": {"type": "cyclic", "num_clients": 5}, "model": with_dropout, "trainer": trainer(noisy_step)},
    ],
    ids=["fedavg", "fedasync", "cyclic"],
)
def test_one_seed_gives_the_same_bits_on_any_number_of_workers(sections):
    spec = digits_job(clients={"count": 20, "reply_delay": "lognormal"}, **sections)
    first, *others = (fedctl.run(spec, set={"executor.workers": workers}) for workers in (0, 1, 3))
    for other in others:
        assert other.model.params == first.model.params
        assert timeless(other.history) == timeless(first.history)
    assert fedctl.run(spec, set={"seed": 1}).model.params != first.model.params


def test_a_killed_workers_tasks_run_again_and_count_once(tmp_path):
    def train(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        if client.index == 1 and model.current_round == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        model.params["w"].add_(torch.rand(1) * client.state["turns"])
        return model

    wounded = fedctl.run(job(2, clients={"count": 4}, trainer=trainer(train)))
    assert len(events(wounded.path, "worker_lost")) == 1
    assert wounded.model.params == fedctl.run(job(clients={"count": 4}, trainer=trainer(train))).model.params


def test_a_task_that_keeps_killing_workers_fails_the_job():
    deadly = trainer(lambda model, client: os._exit(3) if client.index else model)
    with pytest.raises(JobError, match=r"site-2 failed in round 0(.|\n)*died 3 times"):
        fedctl.run(job(2, clients={"count": 2, "on_error": "skip"}, trainer=deadly))


def test_an_error_that_cannot_be_pickled_arrives_as_text():
    def train(model, client):
        raise ValueError("bad batch", threading.Lock())

    with pytest.raises(JobError, match=r"site-1 failed in round 0(.|\n)*test_local_executor.py(.|\n)*bad batch"):
        fedctl.run(job(1, trainer=trainer(train)))


def test_a_trainer_can_start_dataloader_workers():
    def train(model, client):
        model.num_samples = sum(len(labels) for _, labels in DataLoader(client.data, 200, num_workers=1))
        return model

    result = fedctl.run(digits_job(2, workflow={"type": "fedavg", "num_rounds": 1}, trainer=trainer(train)))
    assert sum(event["num_samples"] for event in events(result.path, "result_received")) == 1437


def test_workers_do_not_share_a_datasets_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))

    class Rows(Dataset):
        def __init__(self):
            self.file, self.pid = open(tmp_path / "rows", "rb", buffering=0), os.getpid()  # noqa: SIM115

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return self.pid

    def run(self):
        pids = set()
        while len(pids) < 2:
            pids |= {result.metrics["pid"] for result in self.send_model_and_wait()}

    def train(model, client):
        assert client.data[0] == os.getpid()
        time.sleep(0.02)
        return FLModel(metrics={"pid": os.getpid()})

    fedctl.run(job(2, workflow=workflow(run), data=Rows, trainer=trainer(train)))


SCRIPT = """
import torch, fedctl
print("script ran")
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(SIZE))
for step in STEPS:
    class Trainer:
        def train(self, model, client):
            model.params["w"].add_(step)
            return model
    workflow = {"type": "fedavg", "num_rounds": 2}
    result = fedctl.run({"workflow": workflow, "clients": {"count": 2}, "model": Net, "trainer": Trainer})
    print(result.model.params["w"][-1].item())
"""


def test_a_script_needs_no_main_guard_and_redefined_code_runs():
    Path("script.py").write_text(f"SIZE, STEPS = 1, (1, 2){SCRIPT}")
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "script ran\n2.0\n4.0\n"


def test_code_typed_in_runs_without_fork_or_memfd(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes, os, mmap, random\ndel os.fork, os.sched_getaffinity, mmap.MADV_REMOVE\n"
        "ctypes.CDLL.memfd_create = ctypes.CDLL.malloc_trim = ctypes.CDLL.mallopt = None"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", f"SIZE, STEPS = 1, [1]{SCRIPT}"], text=True, env=environment
    )
    assert output == "script ran\n2.0\n"


def test_a_large_model_needs_no_room_in_dev_shm():
    shrink = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*shrink, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    command = [*shrink, sys.executable, "-c", f"SIZE, STEPS = 5_000_000, [1]{SCRIPT}"]
    assert subprocess.check_output(command, text=True) == "script ran\n2.0\n"


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("number", "status", "held"),  # an open file keeps workers from being forked
    [(signal.SIGINT, 130, "None"), (signal.SIGKILL, -9, "None"), (signal.SIGKILL, -9, "open(__file__)")],
)
def test_no_worker_outlives_its_controller(number, status, held):
    Path("stuck.py").write_text(
        f"import pathlib\nheld = {held}\nclass Trainer:\n    def train(self, model, client):\n"
        "        pathlib.Path(client.name).touch()\n        sum(range(10**15))\n"  # never lets go of the GIL
    )
    controller = psutil.Popen([*FEDCTL, "run", write_job(digits_job(2, trainer="stuck:Trainer"))])
    workers = []
    try:
        wait_until(lambda: len(list(Path().glob("site-*"))) == 2)
        workers = controller.children(recursive=True)
        controller.send_signal(number)
        assert controller.wait(10) == status
        assert len(workers) >= 2
        wait_until(lambda: not any(map(alive, workers)), 10)
    finally:
        for process in filter(alive, (controller, *workers)):
            process.kill()


FORKING_HOST = """
import os, sys, time, fedctl
class Forks(fedctl.ModelController):
    def run(self):
        print(os.fork() or time.sleep(60), flush=True)
        time.sleep(60)
fedctl.run({"workflow": Forks, "clients": {"count": 1}, "model": {"type": "mlp", "sizes": [1, 1]}, "trainer": object})
"""


def test_no_worker_outlives_a_killed_host_that_had_forked():
    with psutil.Popen([sys.executable, "-c", FORKING_HOST], stdout=subprocess.PIPE) as host:
        fork = psutil.Process(int(host.stdout.readline()))
        workers = set(host.children(recursive=True)) - {fork}
        host.kill()
    try:
        assert workers
        wait_until(lambda: not any(map(alive, workers)), 10)
    finally:
        fork.kill()


def test_jobs_leave_the_host_as_they_found_it():
    def footprint():
        me = psutil.Process()
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        settings = torch.get_num_threads(), os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGINT)
        return me.num_fds(), threading.active_count(), me.children(), generators, settings

    fedctl.run(digits_job())
    gc.collect()
    before, held = footprint(), []
    gc.disable()
    try:
        for workers in (0, 2):
            held.append(fedctl.run(digits_job(workers)))
            assert footprint() == before
    finally:
        gc.enable()


def own_memory(process):
    """Its proportional memory, without its share of the libraries, which grows when other tests' processes end."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))


class MemoryWatch:
    """The proportional memory of this process and its workers, after each round."""

    def __init__(self, rounds):
        self.rounds, self.readings = rounds, []

    @fedctl.hookimpl
    def save_model(self, controller):
        if controller.current_round in self.rounds:
            me = psutil.Process()
            self.readings.append(sum(map(own_memory, (me, *me.children(recursive=True)))))


MODEL_BYTES = 20_000_000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs PSS")


def heavy():
    return nn.Linear(MODEL_BYTES // 4, 1, bias=False)


@on_linux
@pytest.mark.parametrize("name", ["fedavg", "fedasync"])
def test_memory_is_flat_over_rounds(name):
    watch, clients = MemoryWatch({40, 199}), {"count": 3, "reply_delay": [1e6, 1, 1]}
    fedctl.run(job(1, workflow={"type": name, "num_rounds": 200}, clients=clients, model=heavy), plugins=[watch])
    assert watch.readings[1] - watch.readings[0] < 2.5 * MODEL_BYTES


@on_linux
def test_memory_follows_workers_and_not_clients():
    def train(model, client):
        time.sleep(0.5 if client.index == 0 else 0)
        model.params["weight"].add_(1)
        return model

    def run(self):
        for number in self.rounds(2):
            targets = self.clients[: (10, 300)[number]]
            self.send_model_and_wait(data=self.load_model(), targets=targets, aggregator=fedctl.WeightedMean())
            self.save_model(self.load_model())

    watch = MemoryWatch({0, 1})  # blocks are pooled, so the peak is still there to be read
    fedctl.run(
        job(2, workflow=workflow(run), clients={"count": 300}, model=heavy, trainer=trainer(train)), plugins=[watch]
    )
    assert watch.readings[1] - watch.readings[0] < 5 * MODEL_BYTES
