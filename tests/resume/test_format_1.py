"""format-1/run was written by release 0.1.0 and must keep opening, so never regenerate it.

It holds tasks in flight, a part-delivered cohort, client state, a server optimiser's state and a best model.
format-1/unbroken.* come from the same job, run for 10 rounds by the same release.
"""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedctl
from support import events, read_lines

KEPT = Path(__file__).parent / "format-1"


def test_a_run_of_format_1_resumes():
    run = shutil.copytree(KEPT / "run", "run")
    result = fedctl.resume(run, {"workflow.num_rounds": 10, "base": "."})
    assert events(run, "job_resumed")[0]["rounds"] == 4
    assert result.history[:4] == read_lines(KEPT / "run" / "history.jsonl")
    # Another machine may round differently.
    for line, unbroken in zip(result.history, read_lines(KEPT / "unbroken.jsonl"), strict=True):
        assert line["time"] == pytest.approx(unbroken["time"])
        assert line["metrics"]["test_loss"] == pytest.approx(unbroken["metrics"]["test_loss"], rel=1e-4)
    torch.testing.assert_close(dict(result.model.params), safetensors.torch.load_file(KEPT / "unbroken.safetensors"))
