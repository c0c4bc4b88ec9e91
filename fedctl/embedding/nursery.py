"""A process that has imported torch and nothing of any job, from which each job's first worker is forked.

That import is most of a small job's time. No worker ever serves two jobs.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from fedctl.errors import JobError
from fedctl.local import worker
from fedctl.local.process import EXIT_SECONDS, WorkerProcess, hang_up, kill_group

_HOST_CHECK_SECONDS = 1.0
_REAPING_SECONDS = 0.2


def _surroundings() -> object:
    return dict(os.environ), list(map(os.path.abspath, sys.path))


class Nursery:
    def __init__(self) -> None:
        self._surroundings, self._process = _surroundings(), WorkerProcess(__name__)

    @property
    def is_usable(self) -> bool:
        """False once it has died, or a new process would start with another environment. It never writes to us."""
        return self._surroundings == _surroundings() and not self._process.connection.poll()

    def fork(self) -> WorkerProcess:
        """Returns at once."""
        return _ForkedWorker(self._process)

    def close(self) -> None:
        """Once its workers are closed."""
        hang_up(self._process.connection)
        self._process.close(_REAPING_SECONDS)


class _ForkedWorker(WorkerProcess):
    """Not a child of the host. So a third pipe brings back its pid and, by closing, the news of its end."""

    def __init__(self, nursery: WorkerProcess) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        self._news, news = Pipe(duplex=False)
        requests = socket.socket(fileno=os.dup(nursery.connection.fileno()))
        with theirs, lifeline, news, requests, contextlib.suppress(OSError):  # its death shows in `pid`
            socket.send_fds(requests, [b"!"], [theirs.fileno(), lifeline.fileno(), news.fileno()])

    @functools.cached_property
    def pid(self) -> int:  # type: ignore[override]
        try:
            return int(self._news.recv_bytes())
        except EOFError:
            raise JobError("the process that starts workers died: a crash, or too little memory") from None

    def close(self, grace: float = 0) -> None:
        hang_up(self.connection)  # one that was never used then ends by itself
        with self._lifeline, self._news:
            if "pid" in vars(self) and not self._news.closed and not self._news.poll(grace):
                kill_group(self.pid)
                self._news.poll(EXIT_SECONDS)


def main(connection: int, lifeline: int) -> NoReturn:
    os.close(lifeline)
    requests, host = socket.socket(fileno=connection), os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the system reaps the workers
    gc.freeze()
    while os.getppid() == host:
        if not wait([requests], _HOST_CHECK_SECONDS):
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 3)[1]):
            with contextlib.suppress(ChildProcessError):
                os.wait()  # for all of them
            break
        if not os.fork():
            requests.close()
            _become_worker(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _become_worker(connection: int, lifeline: int, descriptor: int) -> NoReturn:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    importlib.invalidate_caches()
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as news:
        with contextlib.suppress(BrokenPipeError):  # the job was cancelled
            news.send_bytes(str(os.getpid()).encode())
        worker.main(connection, lifeline)
