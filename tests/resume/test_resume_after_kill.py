import itertools
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from resume_kit import WORKFLOWS, checkpoints, eventful_job, outcome, toy_job

import fedctl
from support import FEDCTL, cli, events, read_lines, wait_until, write_job

HERE = Path(__file__).parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)]), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def kill(tmp_path_factory):
    command, pipes = [sys.executable, HERE / "resume_killer.py"], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=tmp_path_factory.mktemp("killer"), env=ENVIRONMENT, text=True, **pipes
    ) as killer:

        def ask(path, **request):
            print(json.dumps({"path": str(Path(path).resolve()), **request}), file=killer.stdin, flush=True)
            answer = killer.stdout.readline().strip()
            assert answer in ("killed", "ended")
            return answer == "killed"

        yield ask


@pytest.mark.parametrize("name", WORKFLOWS)
def test_every_workflow_resumes_to_the_unbroken_runs_bits(name, kill):
    spec, rng = eventful_job(name), random.Random(name)
    unbroken = fedctl.run(spec, "unbroken").path
    assert json.loads((unbroken / "job.json").read_text())["trainer"]["cohort"] == 3
    assert not [event for event in events(unbroken, "log") if "ordinary loop" in event["message"]]
    assert events(unbroken, "task_lost")

    first, second = sorted(rng.sample(range(2, spec["workflow"]["num_rounds"] - 2), 2))
    kill("broken", spec=spec, after_lines=first, delay=rng.uniform(0, 0.01))
    kill("broken", after_lines=second, delay=rng.uniform(0, 0.01))
    newest = checkpoints("broken")[-1]
    if name in ("fedavg", "fedasync", "fedcrdt", "gossip"):
        os.truncate(newest, rng.randrange(newest.stat().st_size))
    fedctl.resume("broken", {"executor.workers": 2} if name == "fedbuff" else {})
    assert outcome("broken") == outcome(unbroken)


def test_a_kill_at_each_step_of_a_save_leaves_a_run_that_resumes(kill):
    spec = toy_job(num_rounds=3)
    expected = outcome(fedctl.run(spec, "unbroken").path)
    restarts = set()
    for step in itertools.count():
        if not kill(f"step-{step}", spec=spec, at_operation=step):
            break
        if not Path(f"step-{step}/job.json").exists():
            assert outcome(fedctl.run(spec, f"step-{step}").path) == expected
        fedctl.resume(f"step-{step}")
        assert outcome(f"step-{step}") == expected
        assert not any(map(Path.is_file, Path(f"step-{step}").glob("**/.partial/**")))
        restarts.add(events(f"step-{step}", "job_resumed")[0]["rounds"])
    assert restarts == {0, 1, 2, 3}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_stops_the_command_and_resume_carries_on(number):
    spec = toy_job(num_rounds=10**6, checkpoint={"every_seconds": 0.05 if number == signal.SIGKILL else 3600})
    command = [*FEDCTL, "run", write_job(spec), "--output", "broken", "--set", "executor.workers=2"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            history = Path("broken/history.jsonl")
            wait_until(lambda: history.exists() and history.read_bytes().count(b"\n") > 200)
            if number == signal.SIGKILL:
                wait_until(lambda: checkpoints("broken"))
            with pytest.raises(fedctl.SpecError, match="in use"):
                fedctl.resume("broken")
            os.killpg(process.pid, number)  # as a terminal does
            assert process.wait(30) == (-number if number == signal.SIGKILL else 130)
        finally:
            process.kill()
    if number != signal.SIGKILL:
        assert json.loads(Path("broken/summary.json").read_text())["status"] == "cancelled"

    rounds = history.read_bytes().count(b"\n") + 20
    settings = {"workflow.num_rounds": rounds, "executor.workers": 0}
    if number == signal.SIGINT:
        options = [part for path, value in settings.items() for part in ("--set", f"{path}={value}")]
        assert json.loads(cli("resume", "broken", "--json", *options, env=ENVIRONMENT).stdout)["rounds"] == rounds
    else:
        fedctl.resume("broken", settings)
    assert events("broken", "job_resumed")[0]["rounds"] > 0
    assert outcome("broken") == outcome(fedctl.run(spec, "unbroken", settings).path)
    elapsed = [line["elapsed"] for line in read_lines(history)]
    assert elapsed == sorted(elapsed)
