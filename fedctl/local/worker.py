"""A worker process. The first one sets the job up and, where that is safe, forks the others from itself.

They then share one import of torch, one copy of the data and one proof of the trainer's fast path.
"""

import contextlib
import fcntl
import gc
import multiprocessing.util
import os
import pickle
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import torch

from fedctl.errors import JobError, SpecError
from fedctl.local.arena import Arena
from fedctl.local.channel import WorkerChannel
from fedctl.local.process import kill_group
from fedctl.local.window import DeviceLostError, WorkerWindow
from fedctl.memory import cleanup_memory, keep_freed_memory
from fedctl.runtime import Runtime, describe_error
from fedctl.shipping import unship
from fedctl.tasks import Outcome

_GRACE_SECONDS = 1.0
_LARGE_MODEL = 64 << 20


def main(connection_descriptor: int, lifeline: int) -> NoReturn:
    for descriptor in (connection_descriptor, lifeline):
        os.set_inheritable(descriptor, False)
    children: list[int] = []
    _watch(lifeline, 2 * _GRACE_SECONDS, children)
    # The watcher needs the GIL, which stuck code may hold. On Linux this ends the process group without it, by SIGIO.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    torch.set_num_threads(1)
    keep_freed_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        _live(Connection(connection_descriptor), lifeline, children)
    for child in children:
        os.waitpid(child, 0)
    # Let trainers' files flush and DataLoaders tidy up, but skip the interpreter's slow teardown.
    gc.collect()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    kill_group(os.getpid())
    os._exit(0)


def _live(connection: Connection, lifeline: int, children: list[int]) -> None:
    arena, station = Arena(recv_handle(connection)), connection.recv()
    channel = WorkerWindow(connection, arena, station) if station else WorkerChannel(connection, arena)
    code, shipped, only = pickle.loads(connection.recv_bytes())
    code.enter()
    before = None if station else _threads_and_files()
    gc.freeze()
    try:
        try:
            runtime = Runtime(unship(shipped, code), station and station.device, None if station else arena, only)
        except Exception as error:
            raise JobError(f"the job's code could not be loaded in a worker:\n{describe_error(error)}") from None
        setup = runtime.set_up()
        if setup.params.nbytes > _LARGE_MODEL:
            cleanup_memory()  # of the module that was built for the initial model
    except (SpecError, JobError) as error:
        channel.send((os.getpid(), error, False))
        return
    # A fork would share an open file's position and lose other threads, so either means starting each worker afresh.
    forks = before is not None and _threads_and_files() == before and not torch.cuda.is_initialized()
    channel.send((os.getpid(), setup, forks))
    del setup
    if forks:
        fcntl.fcntl(
            lifeline, fcntl.F_SETFL, 0
        )  # this process now runs nobody's code, and must live to end its children
        channel = _fork_on_request(channel, children)
        runtime.allocator = channel.arena
        _watch(lifeline, _GRACE_SECONDS, children)
        channel.send((os.getpid(), None, False))
    # Otherwise a DataLoader's worker would hold the connection open, and hide this process's death from the host.
    os.register_at_fork(after_in_child=channel.connection.close)
    with contextlib.closing(channel):
        while True:
            reply = _answer(channel, runtime)
            channel.end_loans()
            channel.connection.send_bytes(reply)


def _answer(channel: WorkerChannel, runtime: Runtime) -> bytes:
    repaid, cohorts, clean = channel.receive()
    for address in repaid:
        channel.arena.adopt(address)
    if clean:
        cleanup_memory(cuda_empty_cache=True)
        channel.arena.trim()
    start = time.perf_counter()
    outcomes = [outcome for cohort in cohorts for outcome in runtime.run(cohort)]
    return channel.encode(_device_loss(runtime.device, outcomes) or (outcomes, time.perf_counter() - start))


def _device_loss(device: torch.device, outcomes: list[Outcome]) -> DeviceLostError | None:
    """Wait for the device. CUDA reports a failed kernel late, so none of the outcomes can be trusted after one."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        first_error = next((outcome.error for outcome in outcomes if outcome.error), str(error))
        hint = "A CUDA kernel failed, often for a label or an index out of range. On the CPU the error names the line."
        return DeviceLostError(f"{first_error}\n{hint}")
    return None


def _fork_on_request(channel: WorkerChannel, children: list[int]) -> WorkerChannel:
    """Returns only in a child, with its own channel."""
    gc.freeze()  # or each child's collector would touch, and so copy, every page of objects
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # only by the watcher, which holds no lock
    while True:
        connection = Connection(recv_handle(channel.connection))
        if child := os.fork():
            children.append(child)
            connection.close()
            continue
        os.setpgid(0, 0)
        children.clear()
        channel.connection.close()
        return WorkerChannel(connection, Arena(channel.arena.descriptor))


def _threads_and_files() -> tuple[int, int] | None:
    """None where the system does not tell. The arena's own descriptors do not count."""
    if sys.platform != "linux" or not hasattr(os, "fork") or not os.path.isdir("/proc/self/fd"):
        return None
    files = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
    return len(os.listdir("/proc/self/task")), sum("memfd:fedctl" not in file for file in files)


def _watch(lifeline: int, grace: float, children: list[int]) -> None:
    parent = os.getppid()

    def wait_for_the_end() -> None:
        # A child that the host has forked can hold the lifeline open after the host's death.
        while not wait([lifeline], _GRACE_SECONDS) and os.getppid() == parent:
            pass
        time.sleep(grace)
        for pid in (*children, os.getpid()):
            kill_group(pid)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
