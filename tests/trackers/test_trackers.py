import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import fedctl
from support import digits_job, events, job, workflow


def curve(result, name):
    return [(line["round"], pytest.approx(line["metrics"][name])) for line in result.history if name in line["metrics"]]


def warnings_of(result):
    return [event["message"] for event in events(result.path, "log") if event["level"] == "warning"]


def run_and_redo_from_the_start(spec):
    """Three rounds, and then five from the beginning, as after a kill before the first checkpoint."""
    path = fedctl.run(spec).path
    for file in (path / "checkpoint").iterdir():
        file.unlink()
    lines = (path / "events.jsonl").read_text().splitlines(keepends=True)
    before_the_kill = [line for line in lines if "checkpoint_written" not in line and "job_ended" not in line]
    (path / "events.jsonl").write_text("".join(before_the_kill))
    return fedctl.resume(path, set={"workflow.num_rounds": 5})


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def scalars(log, tag):
    return [(point.step, point.value) for point in log.Scalars(tag)]


def test_tensorboard_holds_each_round_once_after_a_resume():
    result = run_and_redo_from_the_start(digits_job(plugins=["tensorboard"], evaluate={"every": 2}))
    log = read_tensorboard(result.path / "tensorboard")
    assert len(result.history) == 5
    for name in ("train_loss", "test_loss", "test_accuracy"):
        assert scalars(log, name) == curve(result, name)
    assert b'"num_rounds": 5' in log.Tensors("job")[-1].tensor_proto.string_val[0]


def test_tensorboard_takes_only_numbers_and_keeps_runs_apart():
    def run(self):
        for _ in self.rounds(1):
            self.save_model(fedctl.FLModel(metrics={"a": {"b": 2}, "note": "x", "nan": float("nan")}))
        self.save_model(fedctl.FLModel(metrics={"late": 3}))

    spec = job(workflow=workflow(run), plugins=[{"type": "tensorboard", "path": "logs"}])
    fedctl.run(spec, output="one/run")
    fedctl.run(spec, output="two/run")
    logs = [read_tensorboard(folder) for folder in Path("logs").iterdir()]
    found = [{tag: scalars(log, tag) for tag in log.Tags()["scalars"]} for log in logs]
    assert found == [{"a.b": [(0, 2)], "late": [(0, 3)]}] * 2


def test_a_tensorboard_folder_that_cannot_be_made_is_only_a_warning():
    Path("logs").touch()
    result = fedctl.run(digits_job(plugins=[{"type": "tensorboard", "path": "logs"}]))
    assert len(result.history) == 3 and "logs" in warnings_of(result)[0]


@pytest.fixture
def read_mlflow(monkeypatch):
    def client():
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{Path('store.db').absolute()}")

    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
    return client


def test_mlflow_continues_one_run_after_a_resume_and_records_a_failure(read_mlflow):
    def fail(self):
        for _ in self.rounds(1):
            self.save_model(fedctl.FLModel(metrics={"../top@5": 1}))
        raise ValueError

    plugins = [{"type": "mlflow", "tracking_uri": "sqlite:///store.db", "timeout": 240}]
    result = run_and_redo_from_the_start(digits_job(name="study", plugins=plugins))
    with pytest.raises(fedctl.JobError):
        fedctl.run(job(name="study", workflow=workflow(fail), plugins=plugins))

    assert warnings_of(result) == []
    client = read_mlflow()
    failed, run = client.search_runs([client.get_experiment_by_name("study").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", result.path.name)
    history = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "test_loss"))
    assert history == curve(result, "test_loss")
    assert (run.data.params["workflow.num_rounds"], run.data.tags["resumed.workflow.num_rounds"]) == ("3", "5")
    assert run.data.params["trainer.cohort"].isdigit()
    assert not any(name.startswith("plugins") for name in run.data.params)
    assert (failed.info.status, failed.data.metrics) == ("FAILED", {"_._top_5": 1})


def test_a_silent_mlflow_server_costs_only_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as server:
        tracker = {"type": "mlflow", "tracking_uri": f"http://127.0.0.1:{server.getsockname()[1]}", "timeout": 0.2}
        result = fedctl.run(digits_job(plugins=[tracker]))
    assert len(result.history) == 3 and "had not caught up" in warnings_of(result)[0]


def test_an_mlflow_error_is_a_warning_and_its_telemetry_is_off(monkeypatch):
    """Only the tracker's process is given the switches; the host's environment stays as it was."""
    environments, start = [], subprocess.Popen

    def spy(command, **options):
        environments.append(options.get("env"))
        return start(command, **options)

    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", spy)
        result = fedctl.run(job(plugins=[{"type": "mlflow", "tracking_uri": "nonsense://x", "timeout": 240}]))
    assert "nonsense" in warnings_of(result)[0]
    assert dict(os.environ) == before
    assert environments[0]["MLFLOW_DISABLE_TELEMETRY"] == environments[0]["DO_NOT_TRACK"] == "true"


def test_an_engine_refuses_mlflow_unless_allowed():
    with pytest.raises(fedctl.SpecError, match="opens connections"):
        fedctl.make_plan(digits_job(plugins=["mlflow"]), policy=fedctl.Policy(trusted=False))


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_refused_up_front(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    assert importlib.util.find_spec(name) is None
    with pytest.raises(fedctl.SpecError, match=rf"\[{name}\]"):
        fedctl.run(job(plugins=[name]))
