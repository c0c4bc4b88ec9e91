"""Runs jobs in forked children and kills them, so that dozens of kills share one import of torch.

Each line on standard input asks for one run, and the line in reply says whether it was killed before its end.
"""

import itertools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from resume_kit import eventful_job

import fedctl


def die_at_file_operation(number):
    counter, fsync = itertools.count(), os.fsync

    def step():
        if next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda event, _: step() if event in ("os.rename", "os.remove", "os.rmdir") else None)
    os.fsync = lambda descriptor: step() or fsync(descriptor)


def run_and_kill(path, spec=None, after_lines=None, delay=0.0, at_operation=None):
    if not (child := os.fork()):
        try:
            if at_operation is not None:
                die_at_file_operation(at_operation)
            fedctl.resume(path) if spec is None else fedctl.run(spec, path)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    history = Path(path, "history.jsonl")
    while after_lines and not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if history.exists() and history.read_bytes().count(b"\n") >= after_lines:
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            break
        time.sleep(0.001)
    return {0: "ended", -signal.SIGKILL: "killed"}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "failed")


if __name__ == "__main__":
    fedctl.run(eventful_job("fedavg"), "warm-up", {"workflow.num_rounds": 1})
    for line in sys.stdin:
        print(run_and_kill(**json.loads(line)), flush=True)
