import contextlib
import ctypes
import gc
import logging
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import structlog
import torch
from embedding_kit import FOR_EVER, first

import fedctl
from fedctl.store import Store
from support import digits_job, job, trainer, workflow


def host_state():
    return {
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "process": (os.getcwd(), dict(os.environ), list(sys.path), sys.stdout, sys.excepthook, gc.isenabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "logging": (logging.root.level, list(logging.root.handlers), structlog.is_configured()),
    }


def test_the_host_is_untouched_during_and_after_a_job(capfd):
    before = host_state()
    with fedctl.Engine() as engine:
        running = engine.submit(digits_job(1, workflow=FOR_EVER, trainer={"type": "supervised", "cohort": 1}))
        first(running, "round_ended")
        assert host_state() == before
    assert host_state() == before
    assert capfd.readouterr() == ("", "")


def test_the_callers_torch_modes_leave_a_job_alone():
    expected = fedctl.run(digits_job()).model.params
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        result = fedctl.run(digits_job())
    assert result.model.params == expected


def test_logs_reach_the_hosts_configuration_with_the_job_and_the_request_bound():
    captured = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, captured])
    try:
        with fedctl.Engine() as engine, structlog.contextvars.bound_contextvars(request="r-1"):
            (submitted := engine.submit(job(workflow=workflow(lambda self: self.info("hello"))))).result(60)
    finally:
        structlog.reset_defaults()
    assert {(entry["job"], entry["request"]) for entry in captured.entries} == {(submitted.id, "r-1")}
    assert "hello" in [entry.get("message") for entry in captured.entries]


def test_host_plugins_replace_storage_choose_clients_and_wrap_sends():
    stored, answered = {}, []

    class Host:
        @fedctl.hookimpl
        def load_model(self):
            return fedctl.FLModel(params={"w": torch.tensor([100.0])})

        @fedctl.hookimpl
        def save_model(self, model):
            stored[fedctl.current_job().id] = model.params["w"].item()
            return True

        @fedctl.hookimpl
        def sample_clients(self):
            return ["site-2"]

        @fedctl.hookimpl(wrapper=True)
        def send_model_and_wait(self):
            results = yield
            answered.extend(result.client for result in results)
            return results

    class Tenant:
        @fedctl.hookimpl
        def sample_clients(self):
            return ["site-1"]

    with fedctl.Engine(plugins=[Host()]) as engine:
        result = (submitted := engine.submit(job(plugins=[Tenant]))).result(60)
    assert stored == {submitted.id: 105} == {submitted.id: result.model.params["w"].item()}
    assert answered == ["site-2"] * 5
    assert not (result.path / "model.safetensors").exists()
    assert fedctl.current_job() is None


class Nosy:
    def train(self, model, client):
        seen, sys.left_by_a_job = hasattr(sys, "left_by_a_job"), True
        model.metrics = {"seen": float(seen), "setting": float(os.environ.get("SETTING", 0))}
        self.log = open("log", "a")  # noqa: SIM115
        self.log.write("unflushed ")
        return model


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_jobs_fork_from_one_warm_process_and_share_nothing(monkeypatch):
    host, once = psutil.Process(), {"type": "fedavg", "num_rounds": 1}
    others, spec = (
        set(host.children()),
        job(1, workflow=once, clients={"count": 1}, trainer=Nosy),
    )
    with fedctl.Engine(keep_warm=True) as engine:
        assert engine.submit(spec).result(60).metrics == {"seen": 0, "setting": 0}
        [warm] = set(host.children()) - others
        engine.submit(job(1, workflow=FOR_EVER)).cancel()
        assert engine.submit(spec).result(60).metrics == {"seen": 0, "setting": 0}
        assert set(host.children()) - others == {warm}
        monkeypatch.setenv("SETTING", "1")
        assert engine.submit(spec).result(60).metrics == {"seen": 0, "setting": 1}
    assert set(host.children()) <= others
    assert Path("log").read_text() == "unflushed " * 3


def allocated_bytes():
    """What malloc has handed out. The resident size would add whatever it happens to keep for each thread."""

    class Statistics(ctypes.Structure):
        _fields_ = (("numbers", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Statistics
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo2().numbers
    return mapped + in_use


def held():
    process = psutil.Process()
    return {
        "processes": {child.pid for child in process.children(recursive=True)},
        "threads": set(threading.enumerate()),
        "models": sum(type(item) is Store for item in gc.get_objects()),
        "descriptors": process.num_fds(),
        "shared maps": sum("fedctl" in area.path and "memfd" in area.path for area in process.memory_maps(False)),
    }, allocated_bytes()


def run_mixed_jobs(engine, count, with_workers):
    """A third each complete, fail and are cancelled. The handles of the last two kinds are kept."""
    model = {"type": "mlp", "sizes": [1000, 1000]}
    failing = trainer(lambda model, client: 1 / (1 - model.current_round) and model)
    kinds = [{"workflow": {"type": "fedavg", "num_rounds": 2}}, {"trainer": failing}, {"workflow": FOR_EVER}]
    jobs = [engine.submit(job(2 * (i < with_workers), model=model, **kinds[i % 3])) for i in range(count)]
    for i, each in enumerate(jobs):
        if i % 3 == 2:
            first(each, "round_ended")
            each.cancel()
        with contextlib.suppress(fedctl.JobError):
            each.result(120)
    assert [each.status for each in jobs] == (["completed", "failed", "cancelled"] * count)[:count]
    return [each for each in jobs if each.status != "completed"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_fifty_jobs_leave_nothing_behind(request):
    gc.disable()  # a host must not have to wait for a collection
    request.addfinalizer(gc.enable)
    with fedctl.Engine(max_jobs=3) as engine:
        run_mixed_jobs(engine, 3, with_workers=0)
        fedctl.cleanup_memory()
        resources, memory = held()
        kept = run_mixed_jobs(engine, 50, with_workers=3)
        assert held()[0] == resources
        fedctl.cleanup_memory()
        assert held()[1] - memory < 30e6  # any one kind of job would leave 64 MB
        assert len(kept) == 33
