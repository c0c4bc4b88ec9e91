"""A real Ray cluster that can reach nothing, and a process beside it in which tests run their jobs.

Ray listens on the machine's outward address, and asks cloud metadata addresses where it is unless HOME holds
ray_bootstrap_config.yaml. So all of it lives in a network namespace with only loopback, with telemetry off and a
scratch HOME. A PID namespace ends every process with the first.
"""

import contextlib
import importlib.util
import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle
import pytest

ADDRESS = "127.0.0.1:6379"
_UNSHARE = ["unshare", "-nm" if os.geteuid() == 0 else "-rnm", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PREPARE = 'mount --bind nsswitch.conf /etc/nsswitch.conf && ip link set lo up && "$@"'
_HIDE_THE_HOST = 'mount -t tmpfs none "$HOME/host" && exec "$@"'
_NODES = """
import signal, sys
from multiprocessing.connection import Connection
from ray.cluster_utils import Cluster

nodes = int(sys.argv[3])
node = {"num_cpus": 2 // nodes, "num_gpus": 0, "object_store_memory": 2 * 10**9}
head = {**node, "gcs_server_port": int(sys.argv[1]), "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
for _ in range(1, nodes):
    cluster.add_node(**node)
Connection(int(sys.argv[2])).send_bytes(b"ready")
signal.pause()
"""


class Cluster:
    """The nodes cannot see what is under `host_folder`, as if they were other machines."""

    def __init__(self, connection, home):
        self._connection, self.home, self.host_folder = connection, home, home / "host"

    def call(self, function, *args, **kwargs):
        """Run a function in the cluster's namespace, in this working directory, and return or raise as it does."""
        module = sys.modules[function.__module__]
        by_value = module.__name__.startswith("test_")
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            self._connection.send_bytes(cloudpickle.dumps((os.getcwd(), function, args, kwargs)))
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
        return self._answer()

    def _answer(self):
        value, error = pickle.loads(self._connection.recv_bytes())
        if error is not None:
            raise error
        return value


@contextlib.contextmanager
def isolated_cluster(nodes=2):
    """Two CPUs, on one node or two."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, for the paths of Ray's sockets
    (home / "host").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    (home / ".ray").mkdir(0o700)
    (home / ".ray" / "auth_token").touch(0o600)
    (home / ".ray" / "auth_token").write_text(secrets.token_hex())
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
        "HOME": str(home),
        "TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray use loopback
        "RAY_enable_worker_prestart": "0",
        "RAY_free_objects_period_milliseconds": "0",  # as docs/ray.md advises
        "RAY_raylet_start_wait_time_s": "120",  # for a loaded machine
        "FLWR_TELEMETRY_ENABLED": "0",
    }
    isolate, place = [*_UNSHARE, "sh", "-c", _PREPARE, "sh"], {"cwd": home, "env": environment}
    ours, theirs = Pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.callback(ours.close)
        with theirs:
            try:
                subprocess.run([*isolate, "true"], check=True, capture_output=True, text=True, **place)
            except (OSError, subprocess.CalledProcessError) as error:
                pytest.skip(f"Ray is only started in a network namespace: {getattr(error, 'stderr', error)}")
            command = [*isolate, sys.executable, __file__, str(theirs.fileno()), str(nodes)]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, **place)
        stack.callback(process.wait)
        stack.callback(process.kill)
        cluster = Cluster(ours, home)
        cluster._answer()
        yield cluster


def _start_nodes(nodes):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in the namespace"
    ours, theirs = Pipe()
    with ours:
        with theirs:
            command = [sys.executable, "-c", _NODES, ADDRESS.rpartition(":")[2], str(theirs.fileno()), nodes]
            subprocess.Popen(["unshare", "-m", "sh", "-c", _HIDE_THE_HOST, "sh", *command], pass_fds=[theirs.fileno()])
        ours.recv_bytes()


def _call(request):
    folder, function, args, kwargs = pickle.loads(request)
    os.chdir(folder)
    return function(*args, **kwargs)


def _answer(connection, function, *args):
    try:
        reply = cloudpickle.dumps((function(*args), None))
    except (Exception, pytest.fail.Exception) as error:
        error.add_note(traceback.format_exc())
        reply = cloudpickle.dumps((None, error))
    connection.send_bytes(reply)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with Connection(int(sys.argv[1])) as tests, contextlib.suppress(EOFError):
        _answer(tests, _start_nodes, sys.argv[2])
        while True:
            _answer(tests, _call, tests.recv_bytes())
