"""Every later release must resume the runs in format-1/, so once 0.1.0 is out they are never written again.

There is one for each built-in workflow, with tasks in flight, part-delivered cohorts, client state and a best model.
Beside each is the end of the same job, unbroken. A new format gets a new folder, from
`PYTHONPATH=tests python tests/resume/test_format_1.py`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from resume_kit import WORKFLOWS, eventful_job

import fedctl
from fedctl.spec import FORMAT_VERSION
from support import events, read_lines

KEPT = Path(__file__).parent / "format-1"
STORED_ROUNDS, ROUNDS = 3, 6


@pytest.mark.parametrize("kept", sorted(KEPT.iterdir()), ids=lambda path: path.name)
def test_a_run_of_format_1_resumes(kept):
    run = shutil.copytree(kept / "run", "run")
    result = fedctl.resume(run, {"workflow.num_rounds": ROUNDS})
    assert events(run, "job_resumed")[0]["rounds"] == STORED_ROUNDS
    assert result.history[:STORED_ROUNDS] == read_lines(kept / "run" / "history.jsonl")
    # Another machine may round differently.
    for line, unbroken in zip(result.history, read_lines(kept / "history.jsonl"), strict=True):
        assert line["time"] == pytest.approx(unbroken["time"])
        assert line["metrics"]["test_loss"] == pytest.approx(unbroken["metrics"]["test_loss"], rel=1e-4)
    unbroken = safetensors.torch.load_file(kept / "model.safetensors")
    torch.testing.assert_close(dict(result.model.params), unbroken, rtol=1e-3, atol=1e-4)


def store(name, folder):
    spec = eventful_job(
        name, model={"type": "mlp", "sizes": [64, 2, 10]}, evaluate={"best": "test_loss"}, checkpoint={}
    )
    spec["trainer"]["local_keys"] = ["3.bias"]
    run = fedctl.run(spec, folder / "run", {"workflow.num_rounds": STORED_ROUNDS}).path
    for file in (run / "job.json", run / "events.jsonl"):
        text = file.read_text()
        for path in (run, Path.cwd()):
            text = text.replace(json.dumps(str(path)), '"."')
        file.write_text(text)
    with tempfile.TemporaryDirectory() as unbroken:
        fedctl.run(spec, unbroken, {"workflow.num_rounds": ROUNDS})
        for file in ("history.jsonl", "model.safetensors"):
            shutil.copy(Path(unbroken, file), folder)


if __name__ == "__main__":
    for name in WORKFLOWS:
        store(name, KEPT.with_name(f"format-{FORMAT_VERSION}") / name)
