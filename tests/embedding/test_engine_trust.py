import json
import os
from pathlib import Path, PurePath
from typing import NamedTuple

import psutil
import pytest
import safetensors.torch
import torch
from embedding_kit import FOR_EVER, cancel_after_a_round, first, noisy_job
from pydantic import ImportString
from torch import nn

import fedctl
from support import AddOne, digits_job, job, trainer, write_job


class Pair(NamedTuple):
    file: Path
    share: float


class Reader(AddOne):
    def __init__(
        self,
        one: Path | None = None,
        either: str | Path | None = None,
        pure: PurePath | None = None,
        keys: dict[Path, int] | None = None,
        frozen: frozenset[Path] | None = None,
        pair: Pair | None = None,
        function: ImportString | None = None,
        text: str = "",
        anything=None,
        own: Path = Path("/opt/the-plugins-own"),
        beside: Path = Path("cache"),
    ):
        pass


class Dialler(AddOne):
    opens_connections = True


class Runner(AddOne):
    names_code = True


class Offers:
    @fedctl.hookimpl
    def register(self, registry):
        for target in (Reader, Dialler, Runner):
            registry.add("trainer", target.__name__.lower(), target)


@pytest.fixture
def engine():
    with fedctl.Engine("home/runs", [Offers()]) as engine:
        yield engine


@pytest.fixture
def base():
    (folder := Path("home/ada").resolve()).mkdir(parents=True)
    for path in (folder / "start.safetensors", Path("home/private.safetensors")):
        safetensors.torch.save_file({"w": torch.tensor([7.0])}, path)
    return folder


def refusal(submit, *arguments, **options):
    with pytest.raises(fedctl.SpecError) as refused:
        submit(*arguments, **options)
    return dict(refused.value.errors)


def starting_from(path, **sections):
    return job(model={"type": job()["model"], "weights": str(path)}, **sections)


@pytest.mark.parametrize(
    ("sections", "path"),
    [
        ({"workflow": "mine:Thing"}, "workflow"),
        ({"model": {"type": "mine:Thing"}}, "model.type"),
        ({"model": {"$python": "mine:Thing"}}, "model"),
        ({"plugins": ["mine:"]}, "plugins[0]"),
        ({"filters": ["mine:Thing"]}, "filters[0]"),
        ({"trainer": {"type": "supervised", "optimizer": "mine:Thing"}}, "trainer.optimizer"),
        ({"clients": {"count": 1, "reply_delay": "mine:Thing"}}, "clients.reply_delay"),
        ({"clients": {"count": 1, "config": {"site-1": {"trainer": "mine:Thing"}}}}, "clients.config.site-1.trainer"),
        ({"trainer": {"type": "reader", "function": "mine:Thing"}}, "trainer.function"),
        ({"trainer": "runner"}, "trainer"),
        ({"trainer": "script"}, "trainer"),
        ({"trainer": "flower"}, "trainer"),
    ],
)
def test_no_option_can_name_code(engine, base, sections, path):
    (base / "mine.py").write_text("raise SystemExit('imported')")
    assert "code" in (message := refusal(engine.submit, job(**sections), base=base)[path])
    assert "does not allow" in message


def test_a_worker_imports_nothing_from_an_untrusted_base(engine, base):
    def train(model, client):
        import importlib.util

        model.metrics = {"found": float(importlib.util.find_spec("optional_extra") is not None)}
        return model

    (base / "optional_extra.py").touch()
    assert engine.submit(job(1, trainer=trainer(train)), base=base).result(60).metrics["found"] == 0


@pytest.mark.parametrize(
    ("sections", "path"),
    [({"executor": "ray"}, "executor"), ({"executor": "network"}, "executor"), ({"plugins": ["mlflow"]}, "plugins[0]")],
)
def test_the_built_ins_that_open_connections_are_refused(engine, sections, path):
    assert "opens connections" in refusal(engine.submit, job(**sections))[path]


def test_allow_admits_connections_but_not_code_and_trusted_admits_both():
    with fedctl.Engine(plugins=[Offers()], allow=["dialler", "runner"]) as engine:
        engine.submit(job(trainer="dialler"))
        assert "trainer" in refusal(engine.submit, job(trainer="runner"))
        engine.submit(job(trainer=Runner)).result(60)  # the host's own object
    with fedctl.Engine(plugins=[Offers()], trusted=True) as engine:
        for name in ("dialler", "runner", "support:AddOne"):
            assert engine.submit(job(trainer=name)).result(60).model.params["w"].item() == 5


def test_files_inside_the_base_can_be_read_and_are_found_again_on_resume(engine, base):
    cancelled = cancel_after_a_round(engine, starting_from("start.safetensors"), base=base)
    with fedctl.Engine(engine.root) as restarted:
        assert restarted.resume(cancelled.path).result(60).model.params["w"].item() == 12


def test_no_path_leads_out_of_the_base(engine, base):
    outside = base.parent / "private.safetensors"
    (base / "link").symlink_to(outside)
    (base / "folder/deep").mkdir(parents=True)
    (base / "folder/deep/link").symlink_to(base / "other")
    (base / "other").mkdir()
    (base / "other/link").symlink_to(outside)
    for path in (outside, "../private.safetensors", "../absent", "link", "folder"):
        assert "outside the job's folder" in refusal(engine.submit, starting_from(path), base=base)["model.weights"]
    assert "model.weights" in refusal(engine.submit, starting_from(outside.name, base=str(base.parent)), base=base)


@pytest.mark.parametrize(
    "options",
    [{"one": ".."}, {"either": ".."}, {"pure": ".."}, {"keys": {"..": 1}}, {"frozen": [".."]}, {"pair": ["..", 1.0]}],
)
def test_paths_are_confined_however_they_are_annotated(engine, base, options):
    [message] = refusal(engine.submit, job(trainer={"type": "reader", **options}), base=base).values()
    assert "outside the job's folder" in message


def test_text_that_reads_as_a_path_is_confined_too(engine, base):
    (base / "link").symlink_to(base.parent)
    for text in (str(base.parent), "../absent", "~/x", "link/private.safetensors"):
        spec = job(trainer={"type": "reader", "text": text, "anything": {"files": [text]}})
        assert refusal(engine.submit, spec, base=base).keys() == {"trainer.text", "trainer.anything"}
    assert "no folder" in refusal(engine.submit, job(trainer={"type": "reader", "text": "home"}))["trainer.text"]
    for text in ("start.safetensors", "n/a", ""):
        engine.submit(job(trainer={"type": "reader", "text": text}), base=base).cancel()


def test_a_relative_default_cannot_be_linked_out_of_the_base(engine, base):
    (base / "cache").symlink_to(base.parent)
    assert refusal(engine.submit, job(trainer="reader"), base=base).keys() == {"trainer.beside"}


@pytest.mark.parametrize("path", ["a\0b", "x" * 5000, "loop"], ids=["null", "long", "loop"])
def test_an_impossible_path_is_a_spec_error(engine, base, path):
    (base / "loop").symlink_to("loop")
    assert "model.weights" in refusal(engine.submit, starting_from(path), base=base)


def test_without_a_base_no_file_can_be_named(engine, base, monkeypatch):
    monkeypatch.chdir(base)
    assert "no folder" in refusal(engine.submit, starting_from("start.safetensors"))["model.weights"]
    engine.submit(job(trainer="reader")).cancel()  # a component's default is not the spec's choice


def test_a_spec_that_is_only_a_string_or_a_list_opens_no_file(engine, base):
    other = engine.submit(job()).result(60).path
    assert "no folder" in refusal(engine.submit, str(other))[""]
    assert "outside the job's folder" in refusal(engine.submit, str(other), base=base)[""]
    assert "a JSON object" in refusal(engine.submit, [str(other)])[""]
    path = write_job(digits_job(), base / "job.json")
    engine.submit(str(path), base=base).cancel()
    engine.submit(path).cancel()


def test_a_base_never_exposes_other_runs(engine, base):
    other = engine.submit(job()).result(60).path
    for folder, path in [
        (base.parent, f"runs/{other.name}/model.safetensors"),
        (engine.root, f"{other.name}/model.safetensors"),
        (other, "model.safetensors"),
        (base.parent, "runs/not-yet-started"),
        (base.parent, "."),
    ]:
        assert "other jobs' runs" in refusal(engine.submit, starting_from(path), base=folder)["model.weights"]
    engine.submit(starting_from("private.safetensors"), base=base.parent).result(60)


@pytest.mark.parametrize("with_base", [True, False])
def test_an_edited_job_file_gains_nothing_on_resume(engine, base, with_base):
    cancelled = cancel_after_a_round(engine, job(), base=base if with_base else None)
    document = json.loads((cancelled.path / "job.json").read_text())
    document["model"]["weights"] = "private.safetensors"
    document |= {"base": str(base.parent), "trainer": {"type": "embedding_kit:Noisy"}}
    (cancelled.path / "job.json").write_text(json.dumps(document))
    assert refusal(engine.resume, cancelled).keys() == {"model.weights", "trainer.type"}


def test_a_trusted_run_under_root_is_not_trusted_on_resume(engine):
    fedctl.run(job(), output=engine.root / "theirs")
    assert "names code" in refusal(engine.resume, "theirs")["trainer.type"]


def test_only_runs_under_root_can_be_reached(engine):
    outside = fedctl.run(job(), output="home/elsewhere").path
    engine.root.mkdir()
    (engine.root / "link").symlink_to(outside)
    for name in (outside, "../elsewhere", "link", "", ".", "..", "a\0b", "x" * 5000):
        assert "there is no job" in refusal(engine.resume, name)[""]
    assert engine.jobs() == []


@pytest.mark.parametrize("name", ["../../escape", "/escape", "..", "a\0b", "é" * 500])
def test_a_name_is_never_a_path(engine, name):
    submitted = engine.submit(job(name=name, clients={"names": ["../escape"]}))
    assert submitted.result(60).path.parent == engine.root
    assert submitted.name == name
    assert not list(Path.cwd().rglob("escape"))


def test_a_tenant_can_neither_run_in_the_host_nor_start_a_crowd_of_workers(engine):
    others = len(psutil.Process().children(recursive=True))
    for asked in (0, 10_000):
        running = engine.submit(job(asked, trainer="reader", workflow=FOR_EVER))
        first(running, "round_ended")
        assert 1 <= len(psutil.Process().children(recursive=True)) - others <= os.cpu_count() + 2  # and two to fork
        running.cancel()
        list(running.events())
    assert (
        "limit"
        in refusal(engine.submit, job(executor={"type": "gpu", "devices": ["cpu"] * (os.cpu_count() + 1)}))["executor"]
    )


def test_limits_on_clients_and_workers_are_reported_together():
    with fedctl.Engine(limits=fedctl.Limits(max_clients=2, max_workers=1)) as engine:
        problems = refusal(engine.submit, job(2, clients={"names": ["a", "b", "c"]}))
        assert problems == {
            "clients.count": "asks for 3, but this host's limit is 2",
            "executor.workers": "asks for 2, but this host's limit is 1",
        }
        finished = engine.submit(job())
        finished.result(60)
        assert "executor.workers" in refusal(engine.resume, finished, set={"executor.workers": 2})
        engine.resume(finished).result(60)
    with pytest.raises(ValueError, match="max_seconds"):
        fedctl.Limits(max_seconds=0)


def test_a_model_over_the_limit_is_stopped_before_it_is_filled():
    built = []

    def layers(count: int):
        return nn.Sequential(*(built.append(None) or nn.Linear(10, 10, bias=False) for _ in range(count)))

    with fedctl.Engine(limits=fedctl.Limits(max_model_bytes=800)) as engine:
        engine.submit(job(model={"type": layers, "count": 2})).result(60)
        built.clear()
        assert "limit of 800 bytes" in refusal(engine.submit(job(model={"type": layers, "count": 99})).result)["model"]
        assert len(built) == 3
        assert "model" in refusal(engine.submit(digits_job(1)).result, 60)


def test_a_job_that_runs_too_long_fails_and_can_be_resumed():
    with fedctl.Engine(limits=fedctl.Limits(max_seconds=0.2)) as engine:
        slow = engine.submit(noisy_job(workflow=FOR_EVER))
        with pytest.raises(fedctl.JobError, match=r"limit of 0\.2 seconds"):
            slow.result(30)
        assert slow.status == "failed"
    with fedctl.Engine() as engine:
        assert first(engine.resume(slow.id), "job_resumed")
