"""Starts a worker process. This imports no torch, so that the worker's import can overlap the host's."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

# Not multiprocessing's spawn, which would run the user's main script again.
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from {} import main; main(*map(int, sys.argv[1:3]))"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
EXIT_SECONDS = 3.0


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


def kill_group(pid: int) -> None:
    """End a worker, and the DataLoader workers that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def hang_up(connection: Connection) -> None:
    """Closing is not enough while a child that the host has forked holds the connection too."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
    connection.close()


class WorkerProcess:
    """It ends by itself when the lifeline closes, so not even a host's SIGKILL leaves it behind."""

    def __init__(self, module: str = "fedctl.local.worker") -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        with theirs, lifeline:
            descriptors = theirs.fileno(), lifeline.fileno()
            arguments = *map(str, descriptors), *map(os.path.abspath, sys.path)
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT.format(module), *arguments],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,  # Ctrl-C is the host's to handle
            )
        self.pid = self._process.pid

    def close(self, grace: float = 0) -> None:
        self.connection.close()
        with self._lifeline, contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        if self._process.returncode is None:
            kill_group(self.pid)
            self._process.wait()
