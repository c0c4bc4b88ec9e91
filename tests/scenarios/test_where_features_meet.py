"""Hooks, cohorts, extras and loops that are each right alone, and must be right together."""

import math

import pytest
import torch

import fedctl
from fedctl import FLModel, Params
from support import AddOne, digits_job, events, job, trainer, workflow


def warnings_of(result):
    return [event["message"] for event in events(result.path, "log") if event["level"] == "warning"]


@pytest.mark.parametrize(
    ("train_cohort", "cause"),
    [(lambda self, models, clients: 1 / 0, "ZeroDivisionError"), (lambda self, models, clients: [], "0 results for")],
)
def test_a_failed_train_cohort_is_reported_and_costs_no_result(train_cohort, cause):
    grouped = type("Grouped", (AddOne,), {"cohort_size": 4, "train_cohort": train_cohort})
    result = fedctl.run(job(trainer=grouped, clients={"count": 8, "on_error": "skip"}))
    assert result.model.params["w"].item() == 5
    assert warnings_of(result)
    assert all(cause in warning for warning in warnings_of(result))


@pytest.mark.parametrize(
    ("extras", "problem"),
    [
        ({}, "has no extras"),
        ({"control_delta": {"w": torch.zeros(2)}}, "does not fit"),
        ({"control_delta": 3}, "does not fit"),
        ({"control_delta": {"w": torch.tensor([math.nan])}}, "NaN"),
    ],
)
def test_one_clients_bad_control_delta_costs_only_its_task(extras, problem):
    def train(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        model.params["w"].add_(client.state["turns"] + client.index)
        is_bad = (client.index, model.current_round) == (1, 0)
        return FLModel(params=model.params, extras=extras if is_bad else {"control_delta": {"w": torch.zeros(1)}})

    spec = job(workflow={"type": "scaffold", "num_rounds": 2}, trainer=trainer(train))
    result = fedctl.run(spec, set={"clients.on_error": "skip"})
    assert result.model.params["w"].item() == 1 + (2 + 2) / 2  # the bad turn left no trace in its client's state
    assert [problem in event["error"] for event in events(result.path, "task_failed")] == [True]
    with pytest.raises(fedctl.JobError, match=f"site-2 failed.*\n.*{problem}"):
        fedctl.run(spec)


@pytest.mark.parametrize("name", ["fedasync", "fedbuff", "fedcrdt", "gossip", "cross_site"])
def test_one_clients_reply_without_params_costs_only_its_task(name):
    def train(model, client):
        return FLModel(extras={"note": 1}) if client.index == 2 else AddOne().train(model, client)

    scripted = trainer(train, evaluate=lambda model, client: FLModel(metrics={"loss": 1.0}))
    clients = {"count": 3, "on_error": "skip", "reply_delay": 1}
    result = fedctl.run(job(workflow={"type": name, "num_rounds": 4}, clients=clients, trainer=scripted))
    assert result.model.params["w"].item() > 0
    assert {event["client"] for event in events(result.path, "task_failed")} == {"site-3"}


@pytest.mark.parametrize(
    "extra", [torch.tensor([1, math.nan]), [{"deep": torch.tensor(math.inf)}], math.nan, [Params({"w": [math.nan]})]]
)
def test_nan_anywhere_in_extras_is_the_clients_error(extra):
    with pytest.raises(fedctl.JobError, match=r"extras\['x'\].* holds NaN or infinity"):
        fedctl.run(job(trainer=trainer(lambda model, client: FLModel(params=model.params, extras={"x": extra}))))


def test_extras_pass_the_filters_and_keep_their_form():
    def extras_of(params):
        values = torch.tensor([[1.0, -8.0], [2.0, 0.5]])
        return {
            "plain": [values, (values.bfloat16(), 3)],
            "whole": torch.arange(4),
            "delta": (params + params) - params,
            "other": Params({"v": values}),
        }

    def run(self):
        [result] = self.send_model_and_wait(data=self.load_model(), targets=["site-1"])
        largest = torch.tensor([[0.0, -8.0], [0.0, 0.0]])
        expected = {"plain": [largest, (largest.bfloat16(), 3)], "whole": torch.arange(4)}
        torch.testing.assert_close({name: result.extras[name] for name in expected}, expected)
        assert result.extras["delta"] == {"w": [0.0, 0.0, 0.0, 4.0]}
        assert result.extras["other"] == {"v": largest}

    scripted = trainer(lambda model, client: FLModel(params=model.params, extras=extras_of(model.params)))
    model = {"type": "support:Tensors", "w": [1, 2, 3, 4]}
    fedctl.run(
        job(workflow=workflow(run), model=model, trainer=scripted, filters=[{"type": "top_k", "fraction": 0.25}])
    )


def test_a_simulation_warns_once_of_each_thing_that_real_sites_would_refuse():
    def run(self):
        model = self.load_model()
        for _ in self.rounds(2):
            self.send_model_and_wait("describe", model)
            self.send_model_and_wait(data=FLModel(params=model.params, extras={"anchor": 1}))
            self.send_model_and_wait(data=FLModel(params=model.params, meta={"trainer": {"lr": 1}}))

    echo = trainer(lambda model, client: model, describe=lambda model, client: FLModel())
    echo.reads_overrides = True
    spec = job(workflow=workflow(run), trainer=echo)
    warnings = warnings_of(fedctl.run(spec))
    assert len(warnings) == 4
    for warning, key in zip(warnings, ("task_names", "task_extras", "reply_extras", "clients.overrides"), strict=True):
        assert key in warning

    declared = workflow(run)
    declared.task_names, declared.task_extras, declared.reply_extras = ("train", "describe"), ["anchor"], ["anchor"]
    assert not warnings_of(fedctl.run({**spec, "workflow": declared}, set={"clients.overrides": {"lr": [0, 1]}}))


def test_on_event_is_called_in_the_order_of_other_hooks_and_once_for_a_plugin():
    heard = []

    class Listens:
        def __init__(self, name):
            self.name = name

        @fedctl.hookimpl
        def on_event(self, event):
            heard.extend([self.name] if event.type == "job_ended" else [])

    first, second = Listens("host 1"), Listens("host 2")
    listed = [{"type": Listens, "name": name} for name in ("job 1", "job 2")]
    fedctl.run(job(plugins=listed), plugins=[first, second, second])
    assert heard == ["host 2", "host 1", "job 2", "job 1"]


@pytest.mark.parametrize(
    ("change", "mean"),
    [
        (lambda results: [results[0], FLModel(params={"w": [9.0]}, num_samples=1)], 5),
        (lambda results: [FLModel(params=result.params * 2, num_samples=1) for result in results], 3),
        (lambda results: results[1:], 2),
    ],
    ids=["replaces", "rescales", "drops"],
)
def test_the_aggregator_takes_the_results_that_a_hook_returns(change, mean):
    class Changes:
        @fedctl.hookimpl(wrapper=True)
        def send_model_and_wait(self):
            return change((yield))

    scripted = trainer(lambda model, client: FLModel(params={"w": [client.index + 1.0]}))
    result = fedctl.run(job(trainer=scripted), set={"workflow.num_rounds": 1}, plugins=[Changes()])
    assert result.model.params["w"].item() == mean


def test_privacy_notices_a_sampling_hook_under_another_name():
    pytest.importorskip("dp_accounting")

    class Picks:
        @fedctl.hookimpl(specname="sample_clients")
        def pick(self):
            return ["site-1"]

    with pytest.raises(fedctl.SpecError, match="a sample_clients hook"):
        fedctl.make_plan(digits_job(workflow={"type": "fedavg", "privacy": "gaussian"}), plugins=[Picks()])


@pytest.mark.parametrize("keeps_the_loop", [False, True])
def test_the_round_that_a_workflow_breaks_out_of_is_in_the_history(keeps_the_loop):
    def run(self):
        model = self.load_model()
        for start in (0, 10):
            self.loop = self.rounds(5, start) if keeps_the_loop else None
            for number in self.loop or self.rounds(5, start):
                [result] = self.send_model_and_wait(data=model, targets=["site-1"])
                model = FLModel(params=result.params, metrics={"w": result.params["w"].item()})
                self.save_model(model)
                if number == start + 1:
                    break

    history = fedctl.run(job(workflow=workflow(run))).history
    assert [(line["round"], line["metrics"]["w"]) for line in history] == [(0, 1), (1, 2), (10, 3), (11, 4)]
