"""One job file for each built-in workflow gives one result on every executor."""

import importlib.util
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedctl
import ray_cluster
from support import DIGITS_JOB, read_lines, write_job

EXISTING_CODE = Path(__file__).parent / "existing_code"


@dataclass
class Row:
    """On the wall clock, results come in any order. `untimed` are options under which that order cannot matter."""

    workflow: dict
    untimed: dict = field(default_factory=dict)
    sections: dict = field(default_factory=dict)


ROWS = {
    "fedavg": Row({"type": "fedavg", "num_rounds": 4, "min_responses": 2}, untimed={"min_responses": 3}),
    "cyclic": Row({"type": "cyclic", "num_rounds": 3}),
    "fedasync": Row({"type": "fedasync", "num_rounds": 10}, untimed={"concurrency": 1}),
    "fedbuff": Row(
        {"type": "fedbuff", "num_rounds": 5},
        untimed={"min_received_num": 3, "broadcast_manner": "after_aggregating"},
    ),
    "fedcrdt": Row({"type": "fedcrdt", "num_rounds": 5, "alpha": 0.7}, untimed={"round_end_fraction": 1.0}),
    "gossip": Row({"type": "gossip", "num_rounds": 4, "sync_freq": 2}, untimed={"sync_freq": 0}),
    "scaffold": Row({"type": "scaffold", "num_rounds": 4, "num_clients": 2}),
    "cross_site": Row({"type": "cross_site", "num_rounds": 3}, sections={"data": {"type": "digits", "holdout": 0.2}}),
    "script": Row({"type": "fedavg", "num_rounds": 3}, sections={"trainer": {"type": "script", "path": "train.py"}}),
    "flower": Row(
        {"type": "fedavg", "num_rounds": 3}, sections={"trainer": {"type": "flower", "client": "client_app:client_fn"}}
    ),
}
CLIENTS = {"count": 3, "reply_delay": [1, 2.5, 4.25]}  # unequal, so that the asynchronous rows see stale results


@pytest.fixture(params=ROWS)
def row(request):
    if request.param == "flower" and importlib.util.find_spec("flwr") is None:
        pytest.skip("needs the flower extra")
    return ROWS[request.param]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.isolated_cluster() as cluster:
        yield cluster


def spec_of(row, folder=Path(), **workflow_options):
    shutil.copytree(EXISTING_CODE, folder, dirs_exist_ok=True)
    workflow = {**row.workflow, **workflow_options}
    return {**DIGITS_JOB, "workflow": workflow, "clients": CLIENTS, "data": "digits", **row.sections}


def run_on(job, executor):
    return fedctl.run(job, set={"executor": executor}).path


def assert_agrees_with_the_caller(run, job, wall_clock=False, tolerance=1e-5):
    """The reference runs the same job file in this process, with no workers."""
    reference = run_on(job, {"type": "local", "workers": 0})
    ours, theirs = (
        {str(file.relative_to(path)): safetensors.torch.load_file(file) for file in models_of(path)}
        for path in (run, reference)
    )
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    history, expected = (read_lines(path / "history.jsonl") for path in (run, reference))
    for line, expected_line in zip(history, expected, strict=True):
        assert line["round"] == expected_line["round"]
        assert wall_clock or line["time"] == expected_line["time"]
        assert line["metrics"] == pytest.approx(expected_line["metrics"], abs=tolerance, rel=tolerance)
    assert history[-1]["metrics"]["test_loss"] < history[0]["metrics"]["test_loss"]


def models_of(run):
    return [run / "model.safetensors", *run.glob("models/*")]


def test_every_built_in_workflow_has_a_row():
    built_in = {offer.name for offer in fedctl.Registry() if offer.kind == "workflow" and offer.origin == "fedctl"}
    assert built_in == {row.workflow["type"] for row in ROWS.values()}


def test_local(row):
    job = write_job(spec_of(row))
    assert_agrees_with_the_caller(run_on(job, {"type": "local", "workers": 2}), job, tolerance=0)


def test_gpu(row):
    job = write_job(spec_of(row))
    assert_agrees_with_the_caller(run_on(job, {"type": "gpu", "devices": ["cpu"]}), job)


def test_network(row):
    pytest.importorskip("grpc")
    from deployment import Deployment

    with Deployment(spec_of(row, **row.untimed), share_data=True) as deployment:
        deployment.run()
    assert_agrees_with_the_caller(deployment.output, deployment.job, wall_clock=True)


def test_ray(row, cluster, tmp_path):
    folder = cluster.host_folder / tmp_path.name
    job = write_job(spec_of(row, folder), folder / "job.json")
    executor = {"type": "ray", "address": ray_cluster.ADDRESS}
    assert_agrees_with_the_caller(cluster.call(fedctl.run, job, set={"executor": executor}).path, job)
