"""A resume never overwrites finished work, and never goes on with other data or under another edition."""

import json
import shutil
from pathlib import Path

import pytest
from resume_kit import contents, interrupted, outcome, toy_job

import fedctl
from support import read_lines

# Written by that release, and never again: two rounds, and beside them the history of four.
RELEASED = Path(__file__).parent / "release-0.1.0" / "holdout"
LONGER = {"workflow.num_rounds": 10}


def results_in(run):
    return {path: content for path, content in contents(run).items() if path.name != "events.jsonl"}


def assert_refused(run, reason, settings=None):
    before = results_in(run)
    with pytest.raises(fedctl.SpecError, match=reason):
        fedctl.resume(run, {**LONGER, **(settings or {})})
    assert results_in(run) == before


@pytest.mark.parametrize("missing", ["", "events.jsonl", "summary.json", "model.safetensors"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_without_its_checkpoints_loses_nothing(is_finished, missing):
    run = fedctl.run(toy_job(4), "run").path if is_finished else interrupted(toy_job(), "run", 3)
    shutil.rmtree(run / "checkpoint")
    if missing:
        (run / missing).unlink()
    assert_refused(run, "starting again would overwrite")


def test_a_finished_run_whose_only_checkpoint_is_damaged_loses_nothing():
    run = fedctl.run(toy_job(4, checkpoint={}), "run").path
    [checkpoint] = run.glob("checkpoint/*.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert_refused(run, "not a whole checkpoint.*starting again would overwrite")


LOADER = """
import json, pathlib, torch

class Lazy(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        value, label = self.rows[index]
        return torch.tensor([value, 0.0]) + torch.rand(2), label

def load(path: pathlib.Path, form: str):
    def dataset(rows):
        if form == "lazy":
            return Lazy(rows)
        inputs = torch.tensor([[value, 0.0] for value, _ in rows])
        labels = torch.tensor([label for _, label in rows])
        return torch.utils.data.TensorDataset(inputs, labels) if form == "tensors" else list(zip(inputs, labels))

    train, test = json.loads(path.read_text())
    return dataset(train), dataset(test)
"""
ROWS = [[float(number), number % 2] for number in range(24)]
CHANGES = {
    "a row more": [[*ROWS, [24.0, 0]], ROWS],
    "a value": [[*ROWS[:9], [9.5, 1], *ROWS[10:]], ROWS],
    "a label": [[*ROWS[:9], [9.0, 0], *ROWS[10:]], ROWS],
    "the order": [ROWS[::-1], ROWS],
    "the test set": [ROWS, ROWS[1:]],
}


def job_with_data(form="tensors"):
    Path("mine.py").write_text(LOADER)
    Path("rows.json").write_text(json.dumps([ROWS, ROWS]))
    return toy_job(data={"type": "mine:load", "path": "rows.json", "form": form})


@pytest.mark.parametrize("form", ["tensors", "list", "lazy"])
def test_changed_data_is_refused_until_it_is_put_back(form):
    spec = job_with_data(form)
    run = interrupted(spec, "run", 3)
    for changed in CHANGES.values():
        Path("rows.json").write_text(json.dumps(changed))
        assert_refused(run, "data: is not what it was")
    Path("rows.json").write_text(json.dumps([ROWS, ROWS], indent=1))  # other bytes, and the same examples
    fedctl.resume(run)
    assert outcome(run) == outcome(fedctl.run(spec).path)


def test_accepting_changed_data_holds_for_one_command():
    run = interrupted(job_with_data(), "run", 3)
    Path("rows.json").write_text(json.dumps(CHANGES["a value"]))
    fedctl.resume(run, {"checkpoint.accept_changed_data": True})
    fedctl.resume(run, {"workflow.num_rounds": 9})
    Path("rows.json").write_text(json.dumps(CHANGES["a label"]))
    assert_refused(run, "data: is not what it was")


@pytest.mark.parametrize(("edition", "other"), [(1, 2), (2, 1)])
def test_a_run_keeps_its_edition(edition, other):
    run = interrupted(toy_job(edition=edition), "run", 3)
    assert_refused(run, "edition: cannot change on resume", {"edition": other})
    fedctl.resume(run)
    assert json.loads((run / "job.json").read_text())["edition"] == edition


def test_a_run_of_the_first_release_resumes_with_its_held_out_rows():
    run = shutil.copytree(RELEASED / "run", Path("run"))
    assert_refused(run, "edition: cannot change on resume", {"edition": 2})
    fedctl.resume(run, {"workflow.num_rounds": 3})
    history = fedctl.resume(run, {"workflow.num_rounds": 4}).history
    for line, unbroken in zip(history, read_lines(RELEASED / "history.jsonl"), strict=True):
        assert line["metrics"]["test_loss"] == pytest.approx(unbroken["metrics"]["test_loss"], rel=1e-5)
    assert json.loads((run / "job.json").read_text())["edition"] == 1
    anew = fedctl.run(run / "job.json", set={"edition": 2})
    assert anew.metrics["test_loss"] != pytest.approx(history[-1]["metrics"]["test_loss"], rel=1e-4)
