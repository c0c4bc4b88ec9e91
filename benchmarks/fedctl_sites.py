"""Runs a job at real site processes, over mutual TLS on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

FEDCTL = [sys.executable, "-m", "fedctl"]


def memory_of(server: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return sum(process.memory_full_info().pss for process in (server, *server.children(recursive=True)))
    return 0


def deploy(job: dict, output: str, log=None) -> int:
    """Returns the peak memory of the server and its worker."""
    Path("job.json").write_text(
        json.dumps({**job, "executor": {"type": "network", "kit": os.path.abspath("kits/server")}})
    )
    subprocess.run([*FEDCTL, "provision", "job.json"], check=True, stdout=log)
    commands = [["run", "job.json", "--output", output]]
    commands += [["client", "job.json", "--kit", f"kits/site-{i + 1}"] for i in range(job["clients"]["count"])]
    processes = [subprocess.Popen([*FEDCTL, *command], stdout=log, stderr=log) for command in commands]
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
