"""SCAFFOLD, FedProx, FedBN, held-out data and cross-site scores, in whole jobs."""

import json

import pytest
import safetensors.torch
import torch
from algorithms_kit import assert_resumes_exactly
from torch import nn
from torch.utils.data import TensorDataset

import fedctl
from fedctl import FLModel
from support import digits_job, events, job, trainer

# Client k's loss is (x_k * w - y_k) ** 2. The mean loss is least at sum(x * y) / sum(x * x).
POINTS = [(1.0, 4.0), (2.0, -2.0), (0.5, 3.0)]
OPTIMUM = 1.5 / 5.25


def line():
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    return module


def points():
    return [TensorDataset(torch.full((n, 1), x), torch.full((n, 1), y)) for n, (x, y) in enumerate(POINTS, 2)]


def quadratic_job(workflow, **options):
    options = {"type": "supervised", "steps": 5, "optimizer": {"type": "sgd", "lr": 0.05}, **options}
    return job(workflow=workflow, clients={"count": 3}, model=line, data=points, trainer=options)


@pytest.mark.parametrize("cohort", [1, 3])
def test_scaffold_follows_its_formulas_with_some_clients_in_each_round(cohort):
    spec = quadratic_job({"type": "scaffold", "num_rounds": 6, "num_clients": 2, "server_lr": 0.8}, cohort=cohort)
    result = fedctl.run(spec)
    w, c, own = 0.0, 0.0, [0.0] * 3
    for round_ in range(6):
        sampled = [int(e["client"][-1]) - 1 for e in events(result.path, "task_sent") if e["round"] == round_]
        step = control_step = 0.0
        for k in sampled:
            (x, target), y = POINTS[k], w
            for _ in range(5):
                y -= 0.05 * (2 * x * (x * y - target) - own[k] + c)
            change = -c + (w - y) / (5 * 0.05)
            own[k], step, control_step = own[k] + change, step + (y - w) / 2, control_step + change / 3
        w, c = w + 0.8 * step, c + control_step
    assert result.model.params["weight"].item() == pytest.approx(w, abs=1e-5)


def test_scaffold_finds_the_optimum_despite_lost_tasks():
    result = fedctl.run(quadratic_job({"type": "scaffold", "num_rounds": 80}), set={"clients.dropout": 0.2})
    assert events(result.path, "task_lost")
    assert result.model.params["weight"].item() == pytest.approx(OPTIMUM, abs=1e-4)


@pytest.mark.parametrize("extras", [{}, {"control_delta": {"w": [1.0, 2.0]}}, {"control_delta": {"w": [float("inf")]}}])
def test_scaffold_names_a_client_without_a_usable_control(extras):
    reply = trainer(lambda model, client: FLModel(params=model.params, extras=extras))
    with pytest.raises(fedctl.JobError, match=r"site-1 failed.*\n.*control_delta"):
        fedctl.run(job(workflow="scaffold", trainer=reply))


def test_scaffold_resumes_exactly_and_is_the_same_in_workers():
    workflow = {"type": "scaffold", "num_rounds": 5, "num_clients": 4}
    whole, _ = assert_resumes_exactly(digits_job(workflow=workflow))
    assert fedctl.run(digits_job(workers=2, workflow=workflow)).model.params == whole.model.params


@pytest.mark.parametrize("cohort", [1, 3])
def test_fedprox_follows_its_formula(cohort):
    result = fedctl.run(quadratic_job({"type": "fedavg", "num_rounds": 2}, proximal_mu=3, cohort=cohort))
    w = 0.0
    for _ in range(2):
        ends = [w] * 3
        for _ in range(5):
            ends = [y - 0.05 * (2 * x * (x * y - t) + 3 * (y - w)) for y, (x, t) in zip(ends, POINTS, strict=True)]
        w = (2 * ends[0] + 3 * ends[1] + 4 * ends[2]) / 9
    assert result.model.params["weight"].item() == pytest.approx(w, abs=1e-6)


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10))


def test_local_layers_stay_at_their_clients_are_scored_there_and_resume():
    spec = digits_job(
        workflow={"type": "fedavg", "num_rounds": 4},
        model=normed,
        data={"type": "digits", "holdout": 0.25},
        trainer={"type": "supervised", "steps": 8, "batch_size": 60, "local_keys": ["2.*"]},
    )
    whole, _ = assert_resumes_exactly(spec)
    assert not whole.model.params["2.running_mean"].any()
    assert {event["bytes"] for event in events(whole.path, "result_received")} == {4 * 650}
    assert whole.metrics["test_accuracy"] > 0.75


def numbered():
    rows = torch.arange(100)
    return [TensorDataset(part) for part in rows.split([40, 58, 2, 0])], TensorDataset(torch.tensor([-1]))


def test_holdout_splits_each_clients_share_and_replaces_the_central_test_set():
    seen = {"train": {}, "evaluate": {}}

    def note(task):
        def method(model, client):
            seen[task][client.name] = set(client.data.tensors[0].tolist())
            return FLModel(params=model.params, metrics={"index": client.index})

        return method

    recording = trainer(note("train"), evaluate=note("evaluate"))
    result = fedctl.run(job(clients={"count": 4}, data={"type": numbered, "holdout": 0.8}, trainer=recording))
    assert {name: len(rows) for name, rows in seen["evaluate"].items()} == {"site-1": 32, "site-2": 46, "site-3": 1}
    assert [len(rows) for rows in seen["train"].values()] == [8, 12, 1, 0]
    assert seen["train"]["site-1"] | seen["evaluate"]["site-1"] == set(range(40))
    assert seen["train"]["site-1"] not in (set(range(8)), set(range(32, 40)))
    assert result.metrics["test_index"] == pytest.approx((46 * 1 + 1 * 2) / 79)


def test_cross_site_scores_every_model_at_every_site():
    result = fedctl.run(quadratic_job("cross_site", steps=300, optimizer={"type": "sgd", "lr": 0.2}))
    table = json.loads((result.path / "cross_site.json").read_text())
    fitted = {f"site-{k}": y / x for k, (x, y) in enumerate(POINTS, 1)}
    mean = sum(n * w for n, w in enumerate(fitted.values(), 2)) / 9
    for scores, w in [*((table["sites"][site], w) for site, w in fitted.items()), (table["global"], mean)]:
        losses = [score["metrics"]["test_loss"] for score in scores.values()]
        assert losses == pytest.approx([(x * w - y) ** 2 for x, y in POINTS], abs=1e-3)
    assert (
        result.metrics["own_test_loss"] < 1e-6 < result.metrics["global_test_loss"] < result.metrics["other_test_loss"]
    )
    assert safetensors.torch.load_file(result.path / "models/site-2.safetensors")["weight"].item() == pytest.approx(-1)


def test_cross_site_resumes_exactly(tmp_path):
    data = {"type": "digits", "partition": "dirichlet", "holdout": 0.2}
    whole, _ = assert_resumes_exactly(digits_job(workflow={"type": "cross_site", "num_rounds": 3}, data=data))
    assert (tmp_path / "broken/cross_site.json").read_text() == (whole.path / "cross_site.json").read_text()


def test_cross_site_says_who_is_missing():
    spec = quadratic_job({"type": "cross_site", "timeout": 1})
    result = fedctl.run(spec, set={"clients.reply_delay": [0, 5, 0]})
    table = json.loads((result.path / "cross_site.json").read_text())
    assert list(table["sites"]) == list(table["global"]) == ["site-1", "site-3"]
    assert any("site-2" in event["message"] for event in events(result.path, "log"))
