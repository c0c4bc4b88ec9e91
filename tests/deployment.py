"""Deploys a job as its users do: `fedctl provision`, a server, and a process for each site, over TLS on loopback."""

import json
import socket
import subprocess
from pathlib import Path

import safetensors.torch

from fedctl_plugins.network.commands import provision
from support import FEDCTL, read_lines, wait_until, write_job


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process(subprocess.Popen):
    """A fedctl command, with all that it prints kept in a file."""

    def __init__(self, log, *arguments):
        self._log = log
        with log.open("w") as file:
            command = [*FEDCTL, *map(str, arguments)]
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return self._log.read_text()

    def ends_with(self, status, timeout=180):
        assert self.wait(timeout) == status, self.output
        return self.output


class Deployment:
    """Use it in a `with`, which ends whatever it started. `spec` must be JSON; `options` are the executor's.

    with Deployment(spec) as deployment:
        params, history = deployment.run()
    """

    def __init__(self, spec, folder=".", **options):
        self.folder = Path(folder).resolve()
        self.address = f"127.0.0.1:{free_port()}"
        self.spec = {**spec, "executor": {"type": "network", "address": self.address, **options}}
        self.job = write_job(self.spec, self.folder / "deployed.json")
        self.kits, self.output = self.folder / "kits", self.folder / "deployed-run"
        provision(self.job, self.kits)
        self.names = list(json.loads((self.kits / "server" / "sites.json").read_text()))
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, *arguments, settings=None):
        changes = [f"--set={path}={json.dumps(value)}" for path, value in (settings or {}).items()]
        self._processes.append(Process(self.folder / f"process-{len(self._processes)}.log", *arguments, *changes))
        return self._processes[-1]

    def server(self, settings=None):
        return self._start("run", self.job, "--output", self.output, settings=settings)

    def resumed_server(self, settings=None):
        return self._start("resume", self.output, settings=settings)

    def site(self, name, settings=None, *arguments):
        return self._start("client", self.job, "--kit", self.kits / name, *arguments, settings=settings)

    def run(self):
        """Run the job to its end, with every site, and give its model and history."""
        server, sites = self.server(), [self.site(name) for name in self.names]
        wait_until(lambda: server.poll() is not None or any(site.poll() for site in sites), 280)
        assert not any(site.poll() for site in sites), "".join(process.output for process in (server, *sites))
        for process in (server, *sites):
            process.ends_with(0)
        return self.params, self.history

    @property
    def params(self):
        path = self.output / "model.safetensors"
        return safetensors.torch.load_file(path) if path.exists() else None

    @property
    def history(self):
        return read_lines(self.output / "history.jsonl")

    def events(self, name=None):
        """Those written so far."""
        path = self.output / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if name in (None, event["event"])]
