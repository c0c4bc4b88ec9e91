"""Files are written whole or not at all: beside other writers, and on a disk with no room."""

import contextlib
import errno
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from resume_kit import outcome, toy_job

import fedctl
from fedctl.rundir import write_atomically
from support import cli, write_job


@pytest.mark.parametrize("names", [("a", "b"), ("a", "a")], ids=str)
def test_a_writer_that_ends_leaves_anothers_staging_alone(names):
    slow_name, quick_name = names
    has_begun, may_end = threading.Event(), threading.Event()

    def write_slowly(path):
        path.write_text("slow")
        has_begun.set()
        assert may_end.wait(30)

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(write_atomically, Path("out", slow_name), write_slowly)
        assert has_begun.wait(30)
        write_atomically(Path("out", quick_name), lambda path: path.write_text("quick"))
        may_end.set()
        slow.result()
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {quick_name: "quick", slow_name: "slow"}


def test_many_writers_share_a_folder():
    def write(number):
        write_atomically(Path("out", str(number)), lambda path: path.write_text(str(number)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(100)))
    assert sorted(int(path.read_text()) for path in Path("out").iterdir()) == list(range(100))


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else():
    def write_half(path):
        path.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(Path("out/a"), lambda path: path.write_text("old"))
    with pytest.raises(OSError, match="No space"):
        write_atomically(Path("out/a"), write_half)
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"a": "old"}


@contextlib.contextmanager
def room_for(size):
    """No file may grow past this size. A child process inherits the limit."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [0, 500, 1500, 6000])
def test_a_run_without_room_says_so_and_can_be_finished_later(size):
    with pytest.raises((fedctl.JobError, fedctl.SpecError)) as failure, room_for(size):
        fedctl.run(toy_job(20), "run")
    assert "File too large" in str(failure.value)
    assert "Traceback" not in str(failure.value)
    if Path("run/job.json").exists():
        fedctl.resume("run")
    else:
        fedctl.run(toy_job(20), "run")
    assert outcome("run") == outcome(fedctl.run(toy_job(20)).path)


@pytest.mark.parametrize("moment", ["task_sent", "round_ended", "checkpoint_written"])
def test_a_disk_that_fills_during_a_run_is_named(moment):
    class FillsTheDisk:
        @fedctl.hookimpl
        def on_event(self, event):
            if event.type == moment and event.round == 3:
                full.enter_context(room_for(0))

    with pytest.raises(fedctl.JobError, match=r"^cannot write .*File too large"), contextlib.ExitStack() as full:
        fedctl.run(toy_job(), "run", plugins=[FillsTheDisk()])
    fedctl.resume("run")
    assert outcome("run") == outcome(fedctl.run(toy_job()).path)


@pytest.mark.parametrize("size", [0, 3000])
def test_a_resume_without_room_says_so_and_loses_nothing(size):
    fedctl.run(toy_job(4), "run")
    with pytest.raises((fedctl.JobError, fedctl.SpecError)) as failure, room_for(size):
        fedctl.resume("run", {"workflow.num_rounds": 8})
    assert "File too large" in str(failure.value)
    assert "Traceback" not in str(failure.value)
    assert len(fedctl.resume("run", {"workflow.num_rounds": 8}).history) == 8


@pytest.mark.parametrize("command", [("init", "new"), ("run", "job.json")], ids=lambda command: command[0])
def test_a_command_without_room_says_so_in_a_line(command):
    write_job(toy_job(trainer="supervised", data="digits", model={"type": "mlp", "sizes": [64, 10]}))
    with room_for(2500):
        done = cli(*command)
    assert done.returncode in (1, 2)
    [line] = done.stderr.splitlines()
    assert line.startswith("error: cannot write") and "File too large" in line
    assert not [path for path in Path("new").rglob("*") if path.is_file()]
