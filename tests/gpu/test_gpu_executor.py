import gc
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import fedctl
from fedctl import FLModel
from support import (
    cli,
    digits_job,
    events,
    job,
    needs_cuda,
    on_cuda,
    on_each_device,
    trainer,
    wait_until,
    workflow,
    write_job,
)

WORKFLOWS = {
    "fedavg": {"server_optimizer": "momentum"},
    "cyclic": {},
    "fedasync": {"concurrency": 3},
    "fedbuff": {"concurrency": 3},
    "fedcrdt": {"num_clients": 3},
    "scaffold": {},
    "cross_site": {},
    "gossip": {"sync_freq": 1, "mixing": "push_sum"},
}


def gpu(*devices, **options):
    return {"type": "gpu", "devices": list(devices), **options}


def normalised_net():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 10))
    net[1].bias.requires_grad_(False)
    return net


@pytest.mark.parametrize(
    "executor",
    [
        gpu("cpu"),
        gpu("cpu", "cpu"),
        on_cuda(gpu("cuda")),
        on_cuda(gpu(0, 0)),
        on_cuda(gpu(0, ipc=False)),
        on_cuda("gpu"),
    ],
    ids=["cpu", "cpu-cpu", "cuda", "cuda-cuda", "no-ipc", "all-visible"],
)
@pytest.mark.parametrize("name", WORKFLOWS)
def test_every_workflow_agrees_with_the_local_executor(name, executor):
    spec = digits_job(
        workflow={"type": name, "num_rounds": 3, **WORKFLOWS[name]},
        clients={"count": 4, "reply_delay": [1, 2, 3, 5]},
        model=normalised_net,
        data="digits",
    )
    spec["trainer"]["batch_size"] = 64
    spec["trainer"]["steps"] = 5
    expected, result = fedctl.run(spec), fedctl.run({**spec, "executor": executor})
    torch.testing.assert_close(dict(result.model.params or {}), dict(expected.model.params or {}), atol=1e-4, rtol=1e-4)
    assert result.metrics == pytest.approx(expected.metrics, abs=0.01)


@on_each_device
def test_models_stay_on_the_device_and_the_host_is_left_alone(device):
    def train(model, client):
        torch.rand(1), np.random.rand(), random.random()
        client.state["sum"] = client.state.get("sum", 0) + torch.ones(1, device=client.device)
        places = {t.device.type for t in (model.params["w"], client.module.w, model.extras["there"])}
        extras = {"sum": client.state["sum"], "flag": torch.tensor(True), "turned": model.extras["here"].T}
        return FLModel(params=model.params * 2, meta={"places": [*places, client.device.type]}, extras=extras)

    def run(self):
        model = self.load_model()
        model.params["w"].fill_(1)
        for size in (0, 10, 100_000):  # the window grows
            model.extras = {"here": torch.rand(size, 2, generator=torch.Generator()), "there": model.params["w"]}
            [result] = self.send_model_and_wait(data=model, targets=["site-1"])
            assert torch.equal(result.extras["turned"], model.extras["here"].T)
            model.params = result.params
            self.cleanup_memory()
        assert {*result.meta["places"], result.params["w"].device.type, result.extras["sum"].device.type} == {device}
        assert (result.extras["sum"].item(), result.extras["flag"].item()) == (3, True)
        self.save_model(model)

    def host():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    fedctl.run(job())  # imports what any job needs
    before, threads, files = host(), threading.active_count(), len(os.listdir("/dev/fd"))
    result = fedctl.run(job(workflow=workflow(run), trainer=trainer(train), executor=gpu(device)))
    assert result.model.params["w"].tolist() == [8]
    assert host() == before
    assert threading.active_count() <= threads
    assert device == "cuda" or len(os.listdir("/dev/fd")) <= files


@on_each_device
def test_a_killed_worker_is_replaced_on_its_device(device, tmp_path):
    def train(model, client):
        if model.current_round == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        model.params["w"].add_(client.device.type == device)
        return model

    result = fedctl.run(job(trainer=trainer(train), executor=gpu(device)))
    assert result.model.params["w"].item() == 5
    assert len(events(result.path, "worker_lost")) == 1


@on_each_device
def test_a_stuck_trainer_can_be_cancelled(device, tmp_path):
    def train(model, client):
        (tmp_path / "pids" / str(os.getpid())).touch()
        threading.Event().wait()

    (tmp_path / "pids").mkdir()
    with fedctl.Engine(root="runs") as engine:
        running = engine.submit(job(trainer=trainer(train), executor=gpu(device)))
        wait_until(lambda: os.listdir("pids"))
        running.cancel()
        with pytest.raises(fedctl.JobCancelledError):
            running.result(timeout=60)
    assert not psutil.pid_exists(int(os.listdir("pids")[0]))


@on_each_device
def test_a_job_resumes_with_more_rounds(device):
    spec = digits_job(workflow={"type": "gossip", "num_rounds": 4}, checkpoint={"every_seconds": 0})
    expected = fedctl.run(spec)
    fedctl.run({**spec, "executor": gpu(device)}, output="short", set={"workflow.num_rounds": 2})
    resumed = fedctl.resume("short", set={"workflow.num_rounds": 4})
    torch.testing.assert_close(dict(resumed.model.params), dict(expected.model.params), atol=1e-4, rtol=1e-4)


@on_each_device
def test_bfloat16_autocast_learns(device):
    spec = digits_job(executor=gpu(device), data="digits", workflow={"type": "fedavg", "num_rounds": 8})
    result = fedctl.run(spec, set={"trainer.autocast": True, "trainer.optimizer.lr": 0.3})
    assert result.metrics["test_accuracy"] > 0.7


@needs_cuda
def test_gpu_memory_returns_to_the_baseline():
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    for name in ("fedavg", "gossip", "fedasync"):
        result = fedctl.run(digits_job(workflow={"type": name, "num_rounds": 3}, executor="gpu"))
        assert all(tensor.is_cpu for tensor in result.model.params.values())
        gc.collect()
        assert torch.cuda.memory_allocated() == baseline


def test_without_a_cuda_device_it_says_so_and_exits_2():
    spec = write_job(digits_job(executor="gpu"))
    finished = cli("run", spec, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert finished.returncode == 2
    assert "executor.devices: no CUDA device" in finished.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("devices", [[], ["tpu"], ["cuda:-1"], ["cuda:99"], ["cpu", 99]])
def test_a_device_that_is_not_there_is_refused(devices):
    with pytest.raises(fedctl.SpecError, match=r"executor\.devices"):
        fedctl.run(job(executor=gpu(*devices)))
