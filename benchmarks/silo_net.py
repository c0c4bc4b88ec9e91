"""silo-net: FedAvg of a 400 MB model among four site processes, over mutual TLS on loopback.

    python benchmarks/silo_net.py [--rounds 4]

Each site adds 1 to every weight, so this times the framework alone. The first round is left out of the median. The
server's memory is the proportional set size of its process and its worker, sampled five times a second.
"""

import argparse
import contextlib
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FEDCTL = [sys.executable, "-m", "fedctl"]
SITES = 4
PARTS = """
import torch

class Blob(torch.nn.Module):
    def __init__(self, tensors: int):
        super().__init__()
        for i in range(tensors):
            self.register_parameter(f"t{i}", torch.nn.Parameter(torch.zeros(1_000_000)))

class AddOne:
    def train(self, model, client):
        for tensor in model.params.values():
            tensor.add_(1.0)
        return model
"""


def memory_of(server: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return sum(process.memory_full_info().pss for process in (server, *server.children(recursive=True)))
    return 0


def deploy(folder: Path, rounds: int, tensors: int) -> int:
    """Run the job, and return the server's peak memory."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "workflow": {"type": "fedavg", "num_rounds": rounds},
        "clients": {"count": SITES},
        "model": {"type": "parts:Blob", "tensors": tensors},
        "trainer": "parts:AddOne",
        "executor": {"type": "network", "address": f"127.0.0.1:{port}"},
    }
    (folder / "parts.py").write_text(PARTS)
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([*FEDCTL, "provision", "job.json"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    commands = [["run", "job.json", "--output", "run"]]
    commands += [["client", "job.json", "--kit", f"kits/site-{i + 1}"] for i in range(SITES)]
    processes = [subprocess.Popen([*FEDCTL, *command], cwd=folder, stdout=subprocess.DEVNULL) for command in commands]
    try:
        server, peak = psutil.Process(processes[0].pid), 0
        while processes[0].poll() is None and not any(process.poll() for process in processes):
            peak = max(peak, memory_of(server))
            time.sleep(0.2)
        if any(process.poll() for process in processes) or any(process.wait(30) for process in processes):
            sys.exit("the server or a site failed")
        return peak
    finally:
        for process in processes:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tensors", type=int, default=100, help="of 4 MB each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        peak = deploy(Path(scratch), arguments.rounds, arguments.tensors)
        whole = time.monotonic() - started
        import safetensors.torch  # only now, so that the server shares no pages of torch with this process

        run = Path(scratch) / "run"
        final = safetensors.torch.load_file(run / "model.safetensors").values()
        assert len(final) == arguments.tensors and all((tensor == arguments.rounds).all() for tensor in final)
        ends = [json.loads(line)["elapsed"] for line in (run / "history.jsonl").read_text().splitlines()]
    seconds = [round(end - start, 3) for start, end in itertools.pairwise(ends)]
    figures = {
        "seconds_per_round": statistics.median(seconds),
        "rounds": seconds,
        "server_peak_mb": round(peak / 1e6),
        "whole_seconds": round(whole, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
