"""This process's one connection to a Ray cluster, shared by its jobs. Nothing here can start a cluster."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

from fedctl import JobError, missing_extra

_CONNECT_SECONDS = 10
_lock = threading.Lock()
_jobs = 0  # on a connection that is fedctl's own


def import_ray() -> ModuleType:
    excepthook = sys.excepthook
    try:
        import ray
    except ImportError:
        raise missing_extra("ray") from None
    sys.excepthook = excepthook  # Ray replaces it on import
    return ray


def require_connection() -> None:
    """Call before using Ray, most of whose functions start a cluster when there is no connection."""
    if not import_ray().is_initialized():
        raise JobError("the connection to Ray was closed while the job was running")


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Use the host's connection if it has one. Otherwise connect, until the last job that needs it has ended."""
    global _jobs
    ray = import_ray()
    with _lock:
        if is_ours := _jobs > 0 or not ray.is_initialized():
            if not ray.is_initialized():
                _connect(ray, address)
            _jobs += 1
    try:
        joined = ray.get_runtime_context().gcs_address
        if not is_ours or _jobs > 1:
            _check_same_cluster(address, joined)
        yield
    finally:
        with _lock:
            _jobs -= is_ours
            if is_ours and not _jobs:
                with _host_left_alone():
                    ray.shutdown()  # only disconnects, since this process started nothing


def _connect(ray: ModuleType, address: str) -> None:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        if address != "auto":  # Ray would retry a dead address for minutes, and takes "local" for "start a cluster"
            socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
        with _host_left_alone():
            ray.init(address, configure_logging=False)
    except (OSError, ValueError) as error:
        raise JobError(f"cannot join a Ray cluster at {address!r}; fedctl never starts one: {error}") from None


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(f'the address must be "auto" or the head node\'s host:port, but is {address!r}')
    return host.strip("[]"), int(port)


def _check_same_cluster(address: str, joined: str) -> None:
    def places(of: str) -> set[object]:
        # Ray reports a loopback address as this node's own.
        host, port = split_address(of)
        found = {info[4][0] for info in socket.getaddrinfo(host, port)}
        return {(ip, port) for ip in found | ({own_ip} if found & {"127.0.0.1", "::1"} else set())}

    own_ip = import_ray().util.get_node_ip_address()
    if address not in ("auto", joined) and not places(address) & places(joined):
        raise JobError(f"the job names the Ray cluster at {address}, but this process is connected to {joined}")


@contextlib.contextmanager
def _host_left_alone() -> Iterator[None]:
    handler, breakpoint_hook = signal.getsignal(signal.SIGTERM), os.environ.get("PYTHONBREAKPOINT")
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
        if breakpoint_hook is None:
            os.environ.pop("PYTHONBREAKPOINT", None)
        else:
            os.environ["PYTHONBREAKPOINT"] = breakpoint_hook
