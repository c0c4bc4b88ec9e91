import contextlib
import dataclasses
import gc
import os
import subprocess
import sys
import tempfile
import threading

import pytest

import fedctl
import ray_cluster
from deployment import Deployment
from fedctl.testing import CheckError, check_executor

CHECKS = ["training", "tasks", "lost_worker", "cancel", "leftovers"]


@pytest.mark.parametrize("executor", ["local", {"type": "gpu", "devices": ["cpu"]}], ids=["local", "gpu"])
def test_the_executors_of_one_machine_pass(executor):
    assert check_executor(executor) == CHECKS


def test_the_ray_executor_passes():
    with ray_cluster.isolated_cluster() as cluster:
        # The count of all descriptors varies by one now and then once Ray has been connected, so ours are named.
        executor = {"type": "ray", "address": ray_cluster.ADDRESS}
        assert cluster.call(check_executor, executor, skip=["leftovers"]) == CHECKS[:-1]

        def held_by_fedctl():
            gc.collect()
            names = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            names += [thread.name for thread in threading.enumerate()]
            return [name for name in names if "memfd:fedctl" in name or name.startswith("fedctl")]

        assert cluster.call(held_by_fedctl) == []


@contextlib.contextmanager
def at_sites(spec):
    with tempfile.TemporaryDirectory() as folder, Deployment(spec, folder) as deployment:
        for name in deployment.names:
            deployment.site(name)
        yield {**deployment.spec, "base": folder}


def test_the_network_executor_passes():
    assert check_executor("network", deploy=at_sites) == ["training", "tasks", "cancel", "leftovers"]


class InProcess(fedctl.LocalExecutor):
    def __init__(self):
        super().__init__(workers=0)


class SharesOneSeed(InProcess):
    def submit(self, cohort, priority):
        super().submit([dataclasses.replace(task, seed=0) for task in cohort], priority)


class DropsState(InProcess):
    def submit(self, cohort, priority):
        super().submit([dataclasses.replace(task, state=None) for task in cohort], priority)


class GivesUpOnLostWorkers(fedctl.LocalExecutor):
    def start(self, context):
        self.heard = []
        return super().start(dataclasses.replace(context, emit=lambda event, **_: self.heard.append(event)))

    def wait(self, timeout):
        outcomes = super().wait(timeout)
        return (
            [fedctl.Outcome(each.task, error="gone") for each in outcomes] if "worker_lost" in self.heard else outcomes
        )


class CannotBeWoken(fedctl.LocalExecutor):
    """Deaf to wake(), and so hears of a cancel only when its own long wait is over."""

    def wait(self, timeout):
        return super().wait(3 if timeout is None else timeout)

    def wake(self):
        pass


def fails(executor, check, message):
    with pytest.raises(CheckError, match=message) as caught:
        check_executor(executor, skip=[other for other in CHECKS if other != check])
    assert caught.value.check == check


def test_wrong_seeds_are_caught():
    fails(SharesOneSeed, "training", "differs from the local executor's")


def test_lost_client_state_is_caught():
    fails(DropsState, "tasks", "count of turns in client.state is 1.0 in one and 2.0 in the other")


def test_a_task_that_dies_with_its_worker_is_caught():
    fails(GivesUpOnLostWorkers, "lost_worker", "differs from the local executor's")


def test_a_deaf_executor_is_caught(monkeypatch):
    monkeypatch.setattr("fedctl.testing.executors.CANCEL_SECONDS", 0.5)
    fails(CannotBeWoken, "cancel", r"wake\(\) must end a wait")


def test_threads_processes_and_descriptors_that_are_left_are_caught(monkeypatch):
    monkeypatch.setattr("fedctl.testing.executors._SETTLE_SECONDS", 0)
    with contextlib.ExitStack() as mess:

        class Untidy(InProcess):
            def start(self, context):
                mess.enter_context(open(os.devnull))
                mess.enter_context(subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=-1))
                (timer := threading.Timer(600, print)).start()
                mess.callback(timer.join)
                mess.callback(timer.cancel)
                return super().start(context)

        process = "the process.*" if sys.platform == "linux" else ""
        fails(Untidy, "leftovers", f"descriptors.*{process}the thread")
