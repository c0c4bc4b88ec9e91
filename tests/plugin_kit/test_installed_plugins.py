"""fedctl's wheel and outside plugins, installed in an environment that sees nothing of this checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import jsonschema
import pytest
import safetensors.torch
import torch

import deployment
import fedctl
import ray_cluster
from fedctl.cli.starting import init
from support import write_job

ROOT = Path(__file__).parents[2]
ROUNDS = {"workflow.num_rounds": 3, "clients.count": 2, "trainer.cohort": 1}


def succeed(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(python, *projects):
    succeed(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", *projects)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `env`, with links to the third-party packages, and the tutorial's `heavy-ball`, installed there."""
    pytest.importorskip("pip")
    home = tmp_path_factory.mktemp("installed")
    venv.create(home / "env", symlinks=True)
    python, [packages] = home / "env/bin/python", home.glob("env/lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "fedctl" not in package.name and package.name != "__pycache__":
            (packages / package.name).symlink_to(package)
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home, cwd=ROOT)
    install(python, *home.glob("*.whl"))
    succeed(home / "env/bin/fedctl", "init", "heavy-ball", "--plugin", "heavy_ball", cwd=home)
    install(python, home / "heavy-ball", ROOT / "examples" / "plugins")
    (broken := packages / "broken_plugin-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken-plugin\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[fedctl]\nbroken = no_such_module\n")
    assert str(home) in succeed(python, "-c", "import fedctl; print(fedctl.__file__)", cwd=home)
    return home


def run_in(home, folder, executor):
    settings = [f"--set={path}={json.dumps(value)}" for path, value in {**ROUNDS, "executor": executor}.items()]
    succeed(home / "env/bin/fedctl", "run", home / "heavy-ball/job.json", "--output", folder, *settings)
    return safetensors.torch.load_file(Path(folder) / "model.safetensors")


@pytest.fixture(scope="module")
def on_local(home):
    return run_in(home, home / "on-local", "local")


def test_the_tutorial_shows_what_init_writes(home):
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs/plugin-tutorial.md").read_text(), re.DOTALL)
    files = ["src/fedctl_heavy_ball/__init__.py", "pyproject.toml", "tests/test_fedctl_heavy_ball.py"]
    for block, file in zip(blocks, files, strict=False):
        assert block in (home / "heavy-ball" / file).read_text()
    assert len(blocks) >= len(files)
    assert len((home / "heavy-ball" / files[0]).read_text().splitlines()) < 40


def test_the_new_packages_own_tests_pass(home):
    assert "2 passed" in succeed(home / "env/bin/python", "-m", "pytest", "-q", cwd=home / "heavy-ball")


def test_it_runs_by_name_on_the_local_executor(home, on_local):
    assert json.loads((home / "on-local/job.json").read_text())["workflow"]["type"] == "heavy_ball"
    assert json.loads((home / "on-local/summary.json").read_text())["metrics"]["test_accuracy"] > 0.8


def test_it_runs_by_name_on_the_gpu_executor(home, on_local):
    gpu = {"type": "gpu", "devices": None if torch.cuda.is_available() else ["cpu"]}
    torch.testing.assert_close(run_in(home, "on-gpu", gpu), on_local, rtol=1e-2, atol=1e-2)


def test_it_runs_by_name_at_real_sites(home, on_local, monkeypatch):
    monkeypatch.setattr(deployment, "FEDCTL", [str(home / "env/bin/fedctl")])
    monkeypatch.setattr(
        deployment, "provision", lambda job, kits: succeed(*deployment.FEDCTL, "provision", job, "--output", kits)
    )
    spec = json.loads((home / "on-local/job.json").read_text())
    with deployment.Deployment({**spec, "base": None}, share_data=True) as deployed:
        torch.testing.assert_close(deployed.run()[0], on_local, rtol=1e-3, atol=1e-4)


def test_it_runs_by_name_on_ray(home, on_local, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(home / "env/bin/python"))  # so the nodes run the wheel too
    with ray_cluster.isolated_cluster() as cluster:
        on_ray = cluster.call(run_in, home, "on-ray", {"type": "ray", "address": ray_cluster.ADDRESS})
    torch.testing.assert_close(on_ray, on_local, rtol=1e-3, atol=1e-4)


def test_list_shows_options_origins_and_failures(home):
    listing = succeed(home / "env/bin/fedctl", "list")
    assert "heavy_ball (from fedctl-heavy-ball)" in listing
    assert "momentum = 0.5  How much of the last step is added to the next." in listing
    for name in ("ifca", "opposed_lines", "two_level", "statistics", "moments"):
        assert f"  {name} (from fedctl-examples)" in listing
    assert "plugin 'broken' of broken-plugin failed to load: ModuleNotFoundError" in listing


def test_schemas_cover_outside_plugins_before_and_after_they_are_installed(home):
    job = json.loads((home / "heavy-ball/job.json").read_text())
    installed = json.loads(succeed(home / "env/bin/fedctl", "schema"))
    for schema in (json.loads((home / "heavy-ball" / job["$schema"]).read_text()), installed):
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(job)
        assert not validator.is_valid({**job, "workflow": {"type": "heavy_ball", "momentum": "high"}})
    for example in (ROOT / "examples" / "plugins").glob("*.json"):
        validator.validate(json.loads(example.read_text()))


def test_the_two_level_example_learns(home):
    job = ROOT / "examples/plugins/two_level.json"
    summary = succeed(
        home / "env/bin/fedctl", "run", job, "--json", "--set=executor.workers=0", "--set=trainer.cohort=1"
    )
    assert json.loads(summary)["metrics"]["test_accuracy"] > 0.9


@pytest.mark.parametrize("name", ["../up", "two words", "9lives", 'a"b', "", "fedavg", "workflows"])
def test_init_refuses_a_name_that_cannot_work(name):
    with pytest.raises(fedctl.SpecError, match="name"):
        init(Path("new"), name)
    assert not Path("new").exists()


def test_init_overwrites_nothing():
    write_job({}, "old/pyproject.toml")
    with pytest.raises(fedctl.SpecError, match="will not overwrite"):
        init(Path("old"), "mine")
    assert [path.name for path in Path("old").iterdir()] == ["pyproject.toml"]
