import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedctl
from fedctl.testing import Reply
from support import workflow


def test_fedavg_weighs_scripted_models_by_their_examples(run_scripted):
    run = run_scripted({"type": "fedavg", "num_rounds": 1}, [Reply(0), Reply(32, num_samples=31)])
    assert run.weights == {"w": [31.0]}
    assert run.sent == [("site-1", "train", 0, {"w": [0.0]}), ("site-2", "train", 0, {"w": [0.0]})]
    assert list(Path.cwd().iterdir()) == []


def test_cyclic_hands_each_change_on(run_scripted):
    clients = [[Reply(add={"a": [1, 2], "b": 0}), Reply()], Reply(add=10)]
    run = run_scripted({"type": "cyclic", "num_rounds": 3}, clients, initial={"a": [0, 0], "b": 5})
    assert run.saved == [{"a": [11, 12], "b": 15}, {"a": [21, 22], "b": 25}, {"a": [31, 32], "b": 35}]


def test_delays_make_an_upload_stale(run_scripted):
    run = run_scripted({"type": "fedasync", "num_rounds": 4, "alpha": 0.6}, [Reply(0), Reply(1)], delays=[1, 3.5])
    assert run.weights["w"] == pytest.approx([0.3])
    assert run.history[-1]["time"] == 3.5


def test_a_scripted_error_fails_the_job_or_is_skipped(run_scripted):
    clients = [Reply(1), Reply(3), Reply(error="out of disk")]
    with pytest.raises(fedctl.JobError, match=r"(?s)site-3.*out of disk"):
        run_scripted("fedavg", clients)
    assert run_scripted("fedavg", clients, on_error="skip").weights == {"w": [2.0]}


def test_any_task_can_be_answered_by_a_function(run_scripted):
    def run(self):
        [result] = self.send_model_and_wait("count")
        self.save_model(fedctl.FLModel(params={"w": result.extras["n"]}), "counted")

    def count(model, client):
        return fedctl.FLModel(extras={"n": torch.tensor([4.0])})

    assert run_scripted(workflow(run), [count]).named == {"counted": {"w": [4.0]}}


def test_the_fixtures_cost_other_projects_no_torch():
    Path("test_other.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'fedctl.testing.fixtures' in sys.modules and not {'torch', 'numpy'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "test_other.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
