import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import safetensors.torch

import fedctl
from support import FASHION_MNIST, FEDCTL, cli, digits_job, needs_fashion_mnist, write_job


def test_init_writes_a_job_that_learns_and_fits_its_schema():
    assert cli("init", "my job").returncode == 0
    done = cli("run", "my job/job.json", "--json")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["status"]) == (0, "completed")
    assert summary["metrics"]["test_accuracy"] > 0.9
    assert Path(summary["model"]).is_file()
    spec = json.loads(Path("my job/job.json").read_text())
    schema = jsonschema.Draft202012Validator(json.loads(Path("my job", spec["$schema"]).read_text()))
    schema.check_schema(schema.schema)
    schema.validate(spec)
    schema.validate(json.loads(Path(summary["path"], "job.json").read_text()))
    assert not schema.is_valid({**spec, "workflow": {"type": "fedavg", "num_round": 1}})
    assert cli("init", "my job").returncode == 2


def test_help_does_not_import_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedctl", "--help"], capture_output=True, text=True
    )
    assert "validate" in imports.stdout
    assert "torch" not in imports.stderr
    assert cli("--version").stdout.startswith("fedctl 0.")


@pytest.mark.parametrize("command", ["run", "validate"])
def test_a_bad_spec_exits_2(command):
    done = cli(
        command, write_job(digits_job(clients={"count": None})), "--set", "workflow.num_round=2", "--set", "seed=x"
    )
    assert done.returncode == 2
    assert sorted(line.split(": ")[1] for line in done.stderr.splitlines()) == [
        "clients.count",
        "seed",
        "workflow.num_round",
    ]


@pytest.mark.parametrize(
    ("source", "round_"),
    [
        ("raise OSError('disk on fire')", 0),
        ("class Trainer:\n    def __init__(self):\n        raise OSError('disk on fire')", 0),
        (
            "class Trainer:\n    def train(self, model, client):\n"
            "        model.params['1.bias'].fill_(model.current_round)\n"
            "        if model.current_round == 2:\n            raise OSError('disk on fire')\n        return model",
            2,
        ),
    ],
    ids=["import", "construction", "training"],
)
def test_a_failing_trainer_exits_1_with_its_traceback(source, round_):
    Path("faulty.py").write_text(source)
    done = cli("run", write_job(digits_job(2, trainer="faulty:Trainer")), "--output", "out")
    assert done.returncode == 1
    for expected in (f"site-1 failed in round {round_}", 'faulty.py", line', "OSError: disk on fire"):
        assert expected in done.stderr
    assert json.loads(Path("out/summary.json").read_text())["status"] == "failed"
    if round_:
        assert safetensors.torch.load_file("out/model.safetensors")["1.bias"].unique().tolist() == [1]
        assert "round 1 " in done.stdout
        assert f"model: {Path('out/model.safetensors').resolve()}" in done.stdout


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "140"}
    with subprocess.Popen([*FEDCTL, "run", write_job(digits_job())], stdout=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal:
            while b"run: " not in screen:
                screen += terminal.read(4096)
            process.wait()
    assert "━" in screen.decode()
    assert b"3/3" in screen


@needs_fashion_mnist
def test_fedavg_learns_fashion_mnist_as_well_as_its_peers():
    spec = Path(__file__).parents[2] / "examples" / "fashion" / "job.json"
    result = fedctl.run(spec, set={"data.path": str(FASHION_MNIST), "evaluate.every": 0})
    assert result.metrics["test_accuracy"] > 0.8
