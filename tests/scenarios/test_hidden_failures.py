"""No workflow hangs, spins, or reports success when it has lost its work."""

import gc
from collections import Counter

import pytest
from scenarios_kit import VARIANTS, each_workflow, run

import fedctl
from fedctl import FLModel, JobError
from support import events


def unchanged(model, client):
    return model


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *((name, "num_clients") for name in ("cyclic", "fedavg", "fedcrdt", "scaffold")),
        *((name, "min_responses") for name in ("cyclic", "fedavg", "gossip", "scaffold")),
        *((name, "concurrency") for name in ("fedasync", "fedbuff")),
    ],
)
def test_a_workflow_that_needs_more_clients_than_the_job_has_is_refused(name, option):
    with pytest.raises(fedctl.SpecError, match=option):
        run(name, unchanged, options={option: 3})


def leaving(*names):
    return {"count": 4, "reply_delay": 1, "offline": {"type": "periods", "clients": {n: [[4.5, None]] for n in names}}}


@pytest.mark.parametrize("name", ["cyclic", "fedavg", "gossip", "scaffold"])
def test_a_job_goes_on_without_a_client_until_it_is_below_its_quorum(name):
    result = run(name, unchanged, 8, leaving("site-4"), {"min_responses": 3})
    assert len(result.history) == 8
    assert [event["client"] for event in events(result.path, "task_lost")] == ["site-4"]  # it is waited for once
    with pytest.raises(JobError, match=r"fell short of 3 results; none came from \['site-3', 'site-4'\]"):
        run(name, unchanged, 8, leaving("site-3", "site-4"), {"min_responses": 3})


@each_workflow
def test_a_job_fails_when_everyone_has_left_for_good(name):
    with pytest.raises(JobError, match="ever"):
        run(name, unchanged, 30, leaving("site-1", "site-2", "site-3", "site-4"))


@each_workflow
def test_a_reply_without_params_is_its_clients_error(name):
    with pytest.raises(JobError, match=r"site-1 (.|\n)*no params"):
        run(name, lambda model, client: FLModel(metrics={"loss": 1}))


def raising(model, client):
    raise RuntimeError("broken")


def empty(model, client):
    return FLModel(params=model.params, num_samples=0)


@each_workflow
@pytest.mark.parametrize(("train", "reason"), [(raising, "broken"), (empty, "had no data")])
def test_a_job_in_which_nothing_usable_comes_fails_and_says_why(name, train, reason):
    with pytest.raises(JobError, match="no site returned a model" if name == "cross_site" else reason):
        run(name, train, 3, {"count": 2, "on_error": "skip"})


@pytest.mark.parametrize(
    "workflow",
    [
        {"type": "fedasync"},
        {"type": "fedbuff", "min_received_num": 5, "concurrency": 2},
        {"type": "fedbuff"},
        {"type": "fedbuff", "time_budget": 1e-3},
        {"type": "fedcrdt"},
        {"type": "gossip", "sync_freq": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("useless", [raising, empty])
def test_a_client_that_is_useless_at_once_does_not_crowd_out_the_slow(workflow, useless):
    def train(model, client):
        return model if client.index else useless(model, client)

    result = run(workflow, train, 10, {"count": 3, "reply_delay": [0, 5, 9], "on_error": "skip"})
    assert len(result.history) == 10
    sent = Counter(event["client"] for event in events(result.path, "task_sent"))
    assert sent["site-1"] <= 2 * (sent["site-2"] + sent["site-3"])


def test_a_resting_agent_without_data_does_not_break_gossips_quorum():
    def train(model, client):
        return model if client.index else empty(model, client)

    clients = {"count": 3, "reply_delay": "lognormal"}
    assert len(run({"type": "gossip", "sync_freq": 3, "min_responses": 3}, train, 20, clients).history) == 20


def test_a_time_budget_far_below_the_delays_is_not_spun_through():
    result = run({"type": "fedbuff", "time_budget": 2**-30}, unchanged, 2, {"count": 2, "reply_delay": [64, 96]})
    assert [line["time"] for line in result.history] == [64 + 2**-30, 96 + 2**-30]


def test_a_client_that_returns_is_asked_while_a_time_budget_waits_for_a_straggler():
    offline = {"type": "periods", "clients": {"site-2": [[0, 50]]}}
    clients = {"count": 2, "reply_delay": [1e6, 1], "offline": offline}
    assert run({"type": "fedbuff", "time_budget": 10}, unchanged, 1, clients).history[0]["time"] == 90


@pytest.mark.parametrize("rounds", [3, 100])
def test_a_job_fails_when_its_aggregator_keeps_having_too_few_models(rounds):
    def train(model, client):
        return model if client.index else raising(model, client)

    options = {"aggregator": {"type": "krum", "num_malicious": 1}}
    with pytest.raises(JobError, match=f"needs 5 models, but had fewer in each of the last {min(rounds, 10)} rounds"):
        run("krum", train, rounds, {"count": 5, "on_error": "skip"}, options)


class CountsModels:
    def __init__(self):
        self.counts = []

    @fedctl.hookimpl
    def save_model(self, controller, name):
        if name is None and controller.current_round in (20, 198):
            gc.collect()
            self.counts.append(sum(type(item) is fedctl.Store for item in gc.get_objects()))


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("trimmed_mean", "discounted", "bf16")])
def test_no_models_pile_up_over_200_rounds_with_a_very_slow_client(name):
    def train(model, client):
        return FLModel("DIFF", {"w": [1.0]})

    gc.freeze()  # hides the objects of other tests
    try:
        run(name, train, 200, {"count": 3, "reply_delay": [1, 1.3, 1e6]}, plugins=[watch := CountsModels()])
    finally:
        gc.unfreeze()
    early, late = watch.counts
    assert late <= early + 8  # the checkpoint held in memory may or may not share the present models
