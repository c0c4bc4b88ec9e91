import numpy as np
import pytest
import torch
from algorithms_kit import mixed_job, problems, replay

import fedctl
from fedctl import FLModel
from fedctl_plugins.aggregators import Krum, Median, TrimmedMean
from support import assert_matches, digits_job, events, job, vector_cases

TYPES = {"FedMedian": "median", "FedTrimmedAvg": "trimmed_mean", "Krum": "krum", "MultiKrum": "krum"}
OPTIONS = {"num_malicious_nodes": "num_malicious", "num_nodes_to_select": "select"}


def combine(aggregator, rows, weights=None):
    for row, weight in zip(rows, weights or [1] * len(rows), strict=True):
        aggregator.add(FLModel(params={"w": torch.as_tensor(row, dtype=torch.float32)}, num_samples=weight))
    return aggregator.result().params["w"]


@vector_cases("flower_robust")
def test_flowers_vectors(case):
    options = {OPTIONS.get(name, name): value for name, value in case["options"].items()}
    models = replay(case, aggregator={"type": TYPES[case["strategy"]], **options})
    for params, round_ in zip(models, case["rounds"], strict=True):
        assert_matches(params, round_["expected"], case)


def test_a_hundred_models_over_several_blocks():
    rows = np.random.default_rng(0).normal(size=(100, 6000)).astype(np.float32)
    np.testing.assert_allclose(combine(Median(), rows), np.median(rows, axis=0), atol=1e-6)
    np.testing.assert_allclose(combine(TrimmedMean(0.29), rows), np.sort(rows, axis=0)[29:71].mean(axis=0), atol=1e-6)
    scores = [np.sort(np.square(rows - row).sum(axis=1))[1:79].sum() for row in rows]
    np.testing.assert_array_equal(combine(Krum(20), rows), rows[np.argmin(scores)])


def test_every_small_number_of_models():
    rows = np.random.default_rng(0).normal(size=(20, 3000)).astype(np.float32)
    for count in range(1, 21):
        np.testing.assert_allclose(combine(Median(), rows[:count]), np.median(rows[:count], axis=0), atol=1e-6)


@pytest.mark.parametrize("aggregator", [Median, TrimmedMean, lambda: Krum(1)])
def test_an_enormous_first_model_with_an_enormous_weight_changes_nothing(aggregator):
    rows = [[3e38, -3e38], [1000.01, 1], [1000.02, 1], [1000.03, 1], [1000.0, 1], [1000.04, 1], [1000.02, 1]]
    assert combine(aggregator(), rows, [1e30, *[1] * 6]).tolist() == pytest.approx([1000.02, 1], abs=0.005)


def test_clients_without_data_have_no_vote():
    assert combine(Median(), [[0], [0], [0], [4], [6]], [0, 0, 0, 1, 9]).item() == 5


def test_multi_krum_can_be_unweighted():
    rows, weights = [[0], [1], [50], [100], [200]], [1, 3, 1, 1, 1]
    assert combine(Krum(1, select=2), rows, weights).item() == 0.75
    assert combine(Krum(1, select=2, weighted=False), rows, weights).item() == 0.5


@pytest.mark.parametrize("name", ["median", "trimmed_mean", {"type": "krum", "select": 5}])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64"])
def test_roles_and_dtypes(name, dtype):
    params = fedctl.run(mixed_job({"type": "fedavg", "num_rounds": 1, "aggregator": name}, 5, dtype)).model.params
    assert params["w"].dtype is getattr(torch, dtype)
    assert params["w"].tolist() == params["tied"].tolist() == [3, 3]
    assert (params["statistic"].item(), params["count"].item(), params["frozen"].tolist()) == (3, 5, [7, 7])


def test_krum_refuses_rounds_too_small_for_it():
    workflow = {"type": "fedavg", "num_clients": 6, "aggregator": {"type": "krum", "num_malicious": 2}}
    assert "needs 7" in problems(job(workflow=workflow, clients={"count": 20}))["workflow.aggregator"]


def test_krum_keeps_the_model_when_too_few_reply():
    workflow = {"type": "fedavg", "num_rounds": 2, "aggregator": {"type": "krum", "num_malicious": 1}}
    offline = {"type": "periods", "clients": {"site-5": [[0, 1]]}}
    result = fedctl.run(job(workflow=workflow, clients={"count": 5, "reply_delay": 1, "offline": offline}))
    assert result.model.params["w"].item() == 1
    assert any("unchanged" in event["message"] for event in events(result.path, "log"))


@pytest.mark.parametrize(
    "options", [{"aggregator": "median", "aggregation_weights": {"site-1": 2}}, {"aggregation_weights": {"site1": 2}}]
)
def test_weights_that_would_be_ignored_are_refused(options):
    assert "workflow.aggregation_weights" in problems(job(workflow={"type": "fedavg", **options}))


class Poison:
    """Two clients in ten send their change reversed and magnified."""

    @fedctl.hookimpl
    def after_receive(self, result):
        if result.client in ("site-1", "site-2"):
            result.params = result.params + result.delta * -11


@pytest.mark.parametrize("aggregator", ["mean", "median", "trimmed_mean", {"type": "krum", "num_malicious": 2}])
def test_a_fifth_of_the_clients_poisoned(aggregator):
    spec = digits_job(
        workflow={"type": "fedavg", "num_rounds": 8, "aggregator": aggregator},
        clients={"count": 10},
        data="digits",
        trainer={"type": "supervised", "epochs": 1 if aggregator == "mean" else 4, "optimizer": {"lr": 0.2}},
    )
    accuracy = fedctl.run(spec, plugins=[Poison()]).metrics["test_accuracy"]
    assert accuracy < 0.2 if aggregator == "mean" else accuracy > 0.8
