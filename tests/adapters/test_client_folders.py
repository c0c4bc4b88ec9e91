"""Each client's script works in a folder of its own, which shows the job's files."""

from pathlib import Path

import pytest

import fedctl
from support import job

SAVING = """
import pathlib, torch
import fedctl.client as flare

name = flare.get_site_name()
path = pathlib.Path({path!r})
assert pathlib.Path("inputs/rows.txt").read_text() == "shared"
while flare.is_running():
    model = flare.receive()
    if model.current_round:
        assert torch.load(path) == (name, model.current_round - 1)
    path.parent.mkdir(exist_ok=True)
    torch.save((name, model.current_round), path)
    flare.send(model)
"""


def saving_job(workers=0, path="./net.pth", **options):
    Path("train.py").write_text(SAVING.format(path=path))
    Path("inputs").mkdir()
    Path("inputs/rows.txt").write_text("shared")
    return job(
        workers,
        workflow={"type": "fedavg", "num_rounds": 3},
        clients={"count": 3},
        model="support:Tensors",
        trainer={"type": "script", "path": "train.py", **options},
    )


def files_of(client):
    folder = Path("run/client-files", client, "working-directory")
    return [str(path.relative_to(folder)) for path in folder.parent.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize(
    ("workers", "path", "keep_alive"),
    [(0, "net.pth", True), (2, "net.pth", True), (0, "net.pth", False), (0, "out/a", True), (0, "inputs/a", True)],
)
def test_three_sites_that_save_under_one_name_each_reload_their_own(workers, path, keep_alive):
    fedctl.run(saving_job(workers, path, keep_alive=keep_alive), "run")
    assert [files_of(f"site-{number}") for number in (1, 2, 3)] == [[path]] * 3


def test_a_file_that_was_already_beside_the_job_is_left_as_it_was():
    Path("net.pth").write_text("the user's")
    fedctl.run(saving_job(), "run")
    assert Path("net.pth").read_text() == "the user's"


def test_a_script_reads_what_lies_above_the_jobs_folder(monkeypatch):
    Path("data").mkdir()
    Path("data/rows.txt").write_text("above")
    Path("study").mkdir()
    monkeypatch.chdir("study")
    spec = saving_job()
    Path("train.py").write_text("assert open('../data/rows.txt').read() == 'above'" + Path("train.py").read_text())
    fedctl.run(spec, "run")
    assert files_of("site-1") == ["net.pth"]


def test_a_site_finds_its_file_again_after_a_resume():
    fedctl.run(saving_job(), "run", {"workflow.num_rounds": 1})
    assert len(fedctl.resume("run", {"workflow.num_rounds": 3}).history) == 3


def test_a_new_run_does_not_see_the_files_of_the_last():
    spec = saving_job()
    fedctl.run(spec, "run")
    assert Path("net.pth").resolve().is_relative_to(Path("run/client-files").resolve())
    Path("train.py").write_text("import os\nassert not os.path.exists('net.pth')\n" + Path("train.py").read_text())
    fedctl.run(spec, "second")


def test_large_weights_beside_the_job_are_never_shared_in_silence():
    Path("net.pth").write_bytes(bytes(9 << 20))
    with pytest.raises(fedctl.JobError, match="too large for each client to get a copy"):
        fedctl.run(saving_job(), "run")
