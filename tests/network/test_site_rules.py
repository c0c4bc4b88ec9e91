"""What a site gives a server that lies, and what it keeps to itself."""

import json
from pathlib import Path

import pytest
import torch
from network_kit import MB, Testbed, counting_job

import fedctl
from fedctl import FLModel, Layout, Params, Role
from fedctl_plugins.network import wire
from support import wait_until

SUPERVISED = {
    "workflow": {"type": "fedavg", "num_rounds": 1},
    "clients": {"count": 1, "on_error": "skip"},
    "model": {"type": "mlp", "sizes": [1, 2]},
    "data": {"type": "parts:rows", "path": "rows.txt"},
    "trainer": {"type": "supervised", "cohort": 1, "optimizer": {"type": "sgd", "lr": 0.1}},
}


@pytest.fixture(autouse=True)
def rows():
    Path("rows.txt").write_text("1 -1 2 -2")


def ask(spec, *tasks, **options):
    """The answers of a site that runs `spec`, to a server whose workflow sends each `(name, change)` instead."""
    answers = []

    class Liar(fedctl.ModelController):
        def run(self):
            for name, change in (*tasks, ("train", lambda model: None)):  # a job needs one good result
                model = self.load_model()
                self.send_model(name, change(model) or model)
                answers.append(self.receive())

    with Testbed(spec, **options) as testbed:
        site = testbed.join("site-1")
        fedctl.run(testbed.job, testbed.output, {"workflow": Liar})
        site.result(60)
    return answers[:-1], "\n".join(site.log)


def overriding(options):
    return "train", lambda model: model.meta.update(trainer=options)


def assert_refused(answer, log, rule):
    assert (answer.params, answer.extras, answer.metrics) == (None, {}, None)
    assert f"rule on {rule}" in answer.error
    assert answer.error in log


def everything_at(server):
    return b"".join(path.read_bytes() for path in server.output.rglob("*") if path.is_file()).decode(errors="replace")


def test_overrides_are_refused_unless_the_sites_job_lists_them():
    spec = {**SUPERVISED, "clients": {**SUPERVISED["clients"], "overrides": {"lr": [0, 0.25]}}}
    refused = [
        {"steps": 1, "batch_size": 1, "lr": 0.1},
        {"lr": 1},
        {"lr": float("nan")},
        {"lr": "0.1"},
        {"optimizer": {"lr": 1}},
        {"optimizer.lr": 1},
        [["lr", 1]],
    ]
    (*answers, still, moved), log = ask(spec, *map(overriding, [*refused, {"lr": 0}, {"lr": 0.25}]))
    for answer in answers:
        assert_refused(answer, log, "overrides")
        assert "0.25" not in answer.error
    assert still.delta.norm() == 0 < moved.delta.norm()


def test_an_evaluation_cannot_be_overridden_either():
    spec = {**SUPERVISED, "workflow": "cross_site"}
    tasks = [(name, overriding({"batch_size": 1})[1]) for name in ("evaluate", fedctl.SCORE)]
    answers, log = ask(spec, *tasks)
    for answer in answers:
        assert_refused(answer, log, "overrides")


@pytest.mark.parametrize(("workflow", "evaluates"), [("fedavg", False), ("parts:ThereAndBack", True)])
def test_only_the_tasks_that_the_sites_workflow_declares_are_run(workflow, evaluates):
    spec = {**counting_job(sites=1), "workflow": workflow, "trainer": "parts:Helpful"}
    spec["clients"]["on_error"] = "skip"
    names = ("evaluate", "secrets", "<build model>", "<finish>")
    (evaluation, *answers), log = ask(spec, *[(name, lambda model: None) for name in names])
    for answer in answers if evaluates else [evaluation, *answers]:
        assert_refused(answer, log, "tasks")
    assert (evaluation.error is None) == evaluates


def test_undeclared_extras_are_refused_both_ways():
    [answer], log = ask(SUPERVISED, ("train", lambda model: model.extras.update(control=model.params.zeros_like())))
    assert_refused(answer, log, "extras")

    spec = counting_job(sites=1, trainer="parts:Helpful", clients={"count": 1, "on_error": "skip"})
    [answer], log = ask(spec, ("train", lambda model: model.meta.update(tell=True)), folder="replies")
    assert_refused(answer, log, "extras")
    assert "'rows'" in log
    assert "rows" not in answer.error  # a key can be made from the data


def test_a_round_cannot_turn_a_schedule_into_a_larger_rate():
    spec = {**SUPERVISED, "trainer": {**SUPERVISED["trainer"], "schedule": {"type": "exponential", "gamma": 0.5}}}
    [answer], log = ask(spec, ("train", lambda model: FLModel(params=model.params, current_round=-10)))
    assert_refused(answer, log, "tasks")


def test_meta_is_an_override_for_a_trainer_that_takes_it_as_options():
    clients = {"count": 1, "on_error": "skip", "overrides": {"lr": [0, 1]}}
    spec = counting_job(sites=1, trainer="parts:Configured", clients=clients)
    metas = [{"batch_size": 1}, {"lr": 5}, {"lr": 0.5}]
    (*answers, allowed), log = ask(
        spec, *[("train", lambda model, meta=meta: model.meta.update(meta)) for meta in metas]
    )
    for answer in answers:
        assert_refused(answer, log, "overrides")
    assert allowed.error is None


def test_declared_extras_pass_the_sites_filters():
    spec = {**SUPERVISED, "workflow": "scaffold", "filters": ["parts:Silence"]}
    [answer], _ = ask(spec, ("train", lambda model: model.extras.update(control=model.params.zeros_like())))
    assert answer.delta.norm() == answer.extras["control_delta"].norm() == 0


def test_the_server_cannot_repeat_a_filters_noise():
    spec = counting_job(rounds=1, sites=1, filters=["parts:Noise"])
    with Testbed(spec) as testbed:
        assert testbed.finish().model.params != testbed.simulated().model.params


@pytest.mark.parametrize(("sections", "rule"), [({"filters": ["top_k"]}, "filters"), ({}, "tensors")])
def test_a_task_without_params_gets_no_unfiltered_or_local_tensors(sections, rule):
    spec = {**SUPERVISED, "trainer": "parts:WholeModule", **sections}
    answers, log = ask(spec, ("train", lambda model: FLModel(meta={"a": 1})), ("train", lambda _: FLModel(params={})))
    for answer in answers:
        assert_refused(answer, log, rule)


def test_a_task_without_params_gets_no_frozen_tensors():
    spec = {**SUPERVISED, "model": "parts:with_frozen_bias", "trainer": "parts:StateDict"}
    [answer], log = ask(spec, ("train", lambda _: FLModel(meta={"a": 1})))
    assert_refused(answer, log, "tensors")


@pytest.mark.parametrize(("name", "role"), [("1.bias", Role.WEIGHT), ("1.weight", Role.BUFFER)])
def test_the_server_cannot_give_a_tensor_another_role(monkeypatch, name, role):
    """A local tensor would be uploaded as a weight, and a weight would skip the filters as a buffer."""

    def relabelled(model):
        entries = [entry._replace(role=role) if entry.name == name else entry for entry in model.params.layout.entries]
        tensors = model.params.read()
        return FLModel(params=Params.pack(Layout.of(entries), tensors, fedctl.allocator_for(torch.device("cpu"))))

    monkeypatch.setattr("fedctl.shelf.Shelf.adopt", lambda self, model, what: model.snapshot())
    spec = {**SUPERVISED, "trainer": {**SUPERVISED["trainer"], "local_keys": ["1.bias"]}, "filters": ["top_k"]}
    [answer], log = ask(spec, ("train", relabelled))
    assert_refused(answer, log, "tensors")


def test_trained_local_tensors_do_not_leave_inside_extras():
    spec = {**SUPERVISED, "workflow": "parts:WithExtras", "trainer": "parts:WholeModule"}
    (first, second), _ = ask(spec, *[("train", lambda model: model.meta.update(echo=True))] * 2)
    assert torch.equal(second.extras["it"]["1.bias"], first.extras["it"]["1.bias"])
    assert second.metrics["bias"] == pytest.approx(first.metrics["bias"] + 1)


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_an_errors_text_and_the_trainers_log_stay_at_the_site(stage):
    with Testbed({**SUPERVISED, "trainer": {"type": "parts:Blurts", "stage": stage}, "clients": {"count": 1}}) as bed:
        Path("rows.txt").rename("ours.txt")
        job, site = bed.serve(), bed.join("site-1", {"data.path": "ours.txt"})
        with pytest.raises(fedctl.JobError, match="KeyError") as failure:
            job.result(60)
        site.exception(60)
    log, reference = "\n".join(site.log), str(failure.value).split()[-1]
    assert all(part in log for part in ("patient 4711", "logged 4711", "Traceback", f"error {reference}:"))
    assert not any(part in everything_at(bed) for part in ("patient 4711", "logged 4711", "Traceback"))


def test_no_option_of_a_sites_reaches_the_server():
    data = {"type": "parts:database", "dsn": "none", "source": "s3://sample", "schema": "x", "tables": {"a": 1}}
    own = {"data.dsn": "postgres://me:hunter2@db", "data.source": "s3://hunter2", "data.schema": "hunter2"}
    with Testbed({**SUPERVISED, "data": data}) as testbed:
        job, relay = testbed.serve(), testbed.relay()
        with pytest.raises(fedctl.SpecError, match=r'data.tables.hunter2: is "hunter2" at the site'):
            testbed.join("site-1", {**own, "data.tables": {"a": 1, "hunter2": "hunter2"}}).result(60)
        testbed.finish(job, [testbed.join("site-1", {**own, **relay.settings})])
    assert ["data.tables" in event["message"] for event in testbed.events("site_refused")] == [True]
    assert "hunter2" not in everything_at(testbed)


def test_the_options_of_a_plain_function_are_compared():
    data = {**SUPERVISED["data"], "partition": {"type": "parts:in_runs", "length": 1}}
    with Testbed({**SUPERVISED, "data": data}, share_data=True) as testbed:
        job = testbed.serve()
        with pytest.raises(fedctl.SpecError, match=r"data.partition.length: is 2 at the site, but 1 at the server"):
            testbed.join("site-1", {"data.partition.length": 2}).result(60)
        testbed.finish(job)


def test_a_site_runs_a_plugin_that_offers_components_and_refuses_one_for_the_server():
    spec = counting_job(rounds=1, sites=1, trainer="offered", plugins=["parts:Offers"])
    with Testbed(spec) as testbed:
        with pytest.raises(fedctl.SpecError, match=r"rule on plugins.*after_receive"):
            testbed.join("site-1", {"plugins": ["parts:Offers", {"type": "parts:KillsTheServer", "round": 0}]})
        assert testbed.finish().model.params["w"].item() == 1


def test_a_site_notices_that_its_data_has_changed_before_a_resume():
    with Testbed(SUPERVISED) as testbed:
        Path("rows.txt").rename("ours.txt")
        own = {"data.path": "ours.txt"}
        testbed.finish(sites=[testbed.join("site-1", own)])
        Path("ours.txt").write_text("1 -1 2 -3")
        server = testbed.resumed_server({"workflow.num_rounds": 2})
        with pytest.raises(fedctl.SpecError, match="has changed since this site joined"):
            testbed.join("site-1", own).result(120)
        testbed.join("site-1", {**own, "checkpoint.accept_changed_data": True}).result(60)
        server.ends_with(0)


def test_a_run_of_edition_1_whose_sites_shared_their_data_is_not_resumed_on_all_of_it():
    with Testbed({**SUPERVISED, "clients": {"count": 2}, "edition": 1}, share_data=True) as testbed:
        testbed.finish()
        for record in testbed.kits.rglob("data-fingerprint"):
            record.unlink()  # release 0.1.0 kept none
        testbed.resumed_server({"workflow.num_rounds": 2, "executor.share_data": False})
        with pytest.raises(fedctl.SpecError, match=r"has 4 examples, but .* with 2.*executor.share_data"):
            testbed.join("site-1", {"executor.share_data": False}).result(120)


def test_with_local_keys_the_sites_score_their_own_models():
    trainer = {**SUPERVISED["trainer"], "local_keys": ["1.weight"], "epochs": 20}
    config = {name: {"data": {"path": f"{name}.txt"}} for name in ("site-1", "site-2")}
    Path("site-1.txt").write_text("1 -1 2")
    Path("site-2.txt").write_text("-3 5")
    with Testbed({**SUPERVISED, "trainer": trainer, "clients": {"count": 2, "config": config}}, workers=1) as testbed:
        expected = testbed.simulated(data={"type": "parts:rows"}).metrics
        assert testbed.finish().metrics == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [{"timeout": 5}, {"min_responses": 1}], ids=["timeout", "quorum"])
def test_a_site_that_is_stuck_in_evaluate_is_left_out(monkeypatch, options):
    monkeypatch.setattr("fedctl.scheduler.STRAGGLER_SECONDS", 0.5)
    Path("stuck").touch()
    spec = counting_job({"type": "fedavg", **options}, rounds=1, trainer="parts:StuckScoring")
    with Testbed({**spec, "data": {"type": "parts:rows", "path": "none"}}) as testbed:
        sites = [testbed.join(name, {"data.path": "rows.txt"}) for name in testbed.names]
        metrics = testbed.serve().result(120).metrics
        Path("stuck").unlink()
        wait_until(lambda: all(site.done() for site in sites))
    assert metrics["test_index"] == 0
    assert any("site-2" in event["message"] and "no reply" in event["message"] for event in testbed.events("log"))


def test_a_steady_slow_link_keeps_its_upload():
    """A chunk takes four times `reconnect_timeout` to arrive."""
    spec = counting_job(rounds=1, sites=1, size=wire.CHUNK_BYTES // 4)
    with Testbed(spec, reconnect_timeout=0.5) as testbed:
        result = testbed.finish(sites=[testbed.join("site-1", testbed.relay(rate=MB / 2).settings)])
    assert result.model.params["w"].unique().tolist() == [1]
    assert not testbed.events("upload_refused")


def test_a_hosts_limits_apply_to_real_sites_without_refusing_them():
    limits = fedctl.Limits(max_model_bytes=1000, max_workers=1)
    with Testbed(counting_job(sites=1)) as testbed, fedctl.Engine("runs", trusted=True, limits=limits) as engine:
        greedy = json.loads(testbed.job.read_text())
        greedy["executor"]["workers"] = 2
        with pytest.raises(fedctl.SpecError, match=r"executor.workers: asks for 2"):
            engine.submit(greedy)
        assert testbed.finish(engine.submit(testbed.job)).model.params["w"].item() == 1 + 2 + 3
