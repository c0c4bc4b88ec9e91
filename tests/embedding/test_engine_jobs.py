import asyncio
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from embedding_kit import FOR_EVER, Gate, cancel_after_a_round, first, noisy_job, submit_held

import fedctl
from fedctl.embedding.engine import fair_shares
from support import digits_job, job, read_lines, timeless, trainer, wait_until, workflow


@pytest.fixture
def engine():
    with fedctl.Engine("runs", max_jobs=2) as engine:
        yield engine


def test_a_bad_spec_is_refused_whole_and_writes_nothing(engine):
    with pytest.raises(fedctl.SpecError) as refusal:
        engine.submit(job(workflow={"type": "fedavg", "num_round": 1}, clients={"count": 0}))
    assert {problem.path for problem in refusal.value.errors} == {"workflow.num_round", "clients.count"}
    assert engine.jobs() == []
    assert not engine.root.exists()


def test_jobs_beyond_max_jobs_wait_their_turn(engine):
    held = [submit_held(engine, noisy_job()) for _ in range(2)]
    waiting, withdrawn = engine.submit(noisy_job()), engine.submit(noisy_job())
    assert [each.status for each in engine.jobs()] == ["running", "running", "queued", "queued"]
    with pytest.raises(TimeoutError, match="still queued"):
        waiting.result(timeout=0.01)
    withdrawn.cancel()
    assert withdrawn.status == "cancelled"
    held[0][1].open()
    expected = waiting.result(60).model.params
    assert held[1][0].status == "running"
    held[1][1].open()
    assert engine.resume(withdrawn).result(60).model.params == expected


def test_jobs_that_run_together_give_the_bits_that_they_give_alone(engine):
    specs = [digits_job(workers=2, seed=seed, trainer={"type": "supervised", "cohort": 1}) for seed in (1, 2)]
    together = [engine.submit(spec) for spec in specs]
    for spec, submitted in zip(specs, together, strict=True):
        result, alone = submitted.result(120), fedctl.run(spec, set={"executor.workers": 0})
        assert result.model.params == alone.model.params
        assert timeless(result.history) == timeless(alone.history)


@pytest.mark.parametrize(
    ("wanted", "cores", "shares"),
    [([8], 8, [8]), ([8, 8, 8], 8, [2, 3, 3]), ([1, "auto"], 8, [1, 7]), ([2, 2, 2], 2, [1, 1, 1])],
)
def test_cores_are_shared_out_fairly(wanted, cores, shares):
    assert fair_shares(dict(enumerate(wanted)), cores) == dict(enumerate(shares))


def test_a_job_keeps_to_its_share_and_takes_back_the_cores_that_another_frees(monkeypatch, tmp_path):
    monkeypatch.setattr("fedctl.embedding.engine.usable_cores", lambda: 2)

    def wait_for_the_other(model, client):
        (tmp_path / client.name).touch()
        while len(list(tmp_path.glob("site-*"))) < 2:
            time.sleep(0.01)
        return model

    with fedctl.Engine() as engine:
        _, gate = submit_held(engine, noisy_job())
        pair = engine.submit(job(2, workflow={"type": "fedavg", "num_rounds": 1}, trainer=trainer(wait_for_the_other)))
        wait_until(lambda: list(tmp_path.glob("site-*")))
        time.sleep(0.3)
        assert len(list(tmp_path.glob("site-*"))) == 1
        gate.open()
        assert len(pair.result(60).history) == 1


def test_a_failure_is_raised_with_its_traceback_and_directory(engine):
    failed = engine.submit(job(trainer=trainer(lambda model, client: 1 / 0)))
    for handle in (failed, failed, None):
        with pytest.raises(fedctl.JobError, match=r"(?s)site-1.*ZeroDivisionError") as failure:
            (handle or fedctl.Engine("runs").job(failed.id)).result(60)
        assert failure.value.path == failed.path
    assert failed.status == "failed"


def test_not_even_a_base_exception_loses_a_job(engine):
    def run(self):
        raise asyncio.CancelledError

    with pytest.raises(fedctl.JobError, match="CancelledError"):
        (failed := engine.submit(job(workflow=workflow(run)))).result(60)
    assert json.loads((failed.path / "summary.json").read_text())["status"] == "failed"


def test_events_are_the_same_for_every_reader_and_offset(engine):
    submitted, gate = submit_held(engine, noisy_job(300))
    stalled, live = submitted.events(), submitted.events()
    seen = [next(live)]
    next(stalled)
    gate.open()
    seen += live
    assert submitted.status == "completed"  # though one reader never came back
    assert [event.type for event in seen] == [line["event"] for line in read_lines(submitted.path / "events.jsonl")]
    assert (seen[0].type, seen[-1].type, seen[0].job, live.offset) == (
        "job_started",
        "job_ended",
        submitted.id,
        len(seen),
    )
    assert [event.round for event in seen if event.type == "round_ended"] == list(range(300))
    assert list(stalled) == seen[1:]
    assert list(fedctl.Engine("runs").job(submitted.id).events(offset=1000)) == seen[1000:]
    assert list(submitted.events(offset=10**6)) == []
    with pytest.raises(ValueError, match="offset"):
        submitted.events(-1)


def test_an_event_loop_keeps_turning_while_it_awaits_a_job():
    async def main():
        async with fedctl.Engine() as engine:
            submitted = engine.submit(noisy_job(), plugins=[gate := Gate()])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(submitted, 0.05)
            rounds = []
            async for event in submitted.events():
                if event.type == "round_ended":
                    rounds.append(event.round)
                    gate.open()
            return rounds, await submitted, await fedctl.Engine().jobs()[0]

    rounds, result, stored = asyncio.run(main())
    assert rounds == [0, 1, 2, 3, 4]
    assert stored.model.params == result.model.params
    assert stored.history == result.history


def test_a_stuck_trainer_is_cancelled_and_the_job_resumes_to_the_same_bits(engine, tmp_path):
    def train(model, client):
        if model.current_round == 2 and not (tmp_path / "stuck").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            (tmp_path / "stuck").touch()
            time.sleep(1000)
        model.params["w"].add_(torch.rand(()))
        return model

    stuck = engine.submit(job(1, trainer=trainer(train)))
    wait_until((tmp_path / "stuck").exists)
    assert next(event for event in stuck.events() if event.type == "task_sent" and event.round == 2)
    stuck.cancel()
    with pytest.raises(fedctl.JobCancelledError):
        stuck.result(timeout=10)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    resumed = engine.resume(stuck, set={"executor.workers": 0})
    assert resumed.result(60).model.params == fedctl.run(noisy_job()).model.params
    assert engine.job(stuck.id) is resumed


def test_a_workflow_that_never_waits_is_cancelled_too(engine):
    def run(self):
        self.info("spinning")
        while True:
            time.sleep(0.01)

    spinning = engine.submit(job(workflow=workflow(run)))
    first(spinning, "log")
    spinning.cancel()
    with pytest.raises(fedctl.JobCancelledError):
        spinning.result(timeout=10)


def test_resume_waits_for_a_job_that_is_stopping_and_refuses_one_that_is_not(engine):
    running = engine.submit(noisy_job(workflow=FOR_EVER))
    first(running, "round_ended")
    with pytest.raises(fedctl.SpecError, match="in use"):
        engine.resume(running)
    elsewhere = fedctl.Engine("runs").job(running.id)
    assert elsewhere.status == "running"
    with pytest.raises(fedctl.JobError, match="elsewhere"):
        elsewhere.cancel()
    running.cancel()
    assert first(engine.resume(running.id), "job_resumed").data["rounds"] > 0


def test_closing_cancels_or_waits_and_then_refuses_jobs():
    with fedctl.Engine(max_jobs=1) as engine:
        cancelled = [engine.submit(noisy_job(workflow=FOR_EVER)) for _ in range(2)]
    assert [each.status for each in cancelled] == ["cancelled", "cancelled"]
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit(noisy_job())
    engine = fedctl.Engine(max_jobs=1)
    finished = [engine.submit(noisy_job()) for _ in range(3)]
    engine.close(cancel=False)
    assert {each.status for each in finished} == {"completed"}


def test_many_threads_can_submit_cancel_and_wait_at_once(engine):
    def use():
        for cancel in (False, True, False):
            submitted = engine.submit(noisy_job())
            if cancel:
                submitted.cancel()
                submitted = engine.resume(submitted)
            outcomes.append(submitted.result(120).model.params["w"].item())

    outcomes = []
    with ThreadPoolExecutor(4) as threads:
        for user in [threads.submit(use) for _ in range(4)]:
            user.result()
    assert outcomes == [fedctl.run(noisy_job(), output="alone").model.params["w"].item()] * 12


def test_a_new_engine_finds_the_hosts_classes_again_by_name(engine):
    cancelled = cancel_after_a_round(engine, noisy_job())
    with fedctl.Engine("runs") as restarted:
        [found] = restarted.jobs()
        assert (found.id, found.name, found.status) == (cancelled.id, "job", "cancelled")
        assert restarted.resume(found).result(60).model.params == fedctl.run(noisy_job()).model.params


HOST = """
import os, signal, sys, fedctl
from embedding_kit import *
engine = fedctl.Engine("runs", max_jobs=1, trusted=True)
jobs = [engine.submit(noisy_job(workflow=FOR_EVER, checkpoint={"every_seconds": 0})), engine.submit(noisy_job())]
first(jobs[0], "checkpoint_written")
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(("ending", "code", "status"), [("killed", -9, "interrupted"), ("exits", 0, "cancelled")])
def test_runs_are_found_and_continued_after_the_host_ends(engine, ending, code, status):
    search = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    host = subprocess.run([sys.executable, "-c", HOST, ending], env={**os.environ, "PYTHONPATH": search}, timeout=120)
    assert host.returncode == code
    started, queued = engine.jobs()
    assert (started.status, queued.status) == (status, status)
    with pytest.raises(fedctl.JobError, match=status):
        started.result()
    rounds = len(read_lines(started.path / "history.jsonl")) + 3
    for found, total in ((started, rounds), (queued, 5)):
        result = engine.resume(found, set={"workflow.num_rounds": total}).result(60)
        assert result.model.params == fedctl.run(noisy_job(total)).model.params
