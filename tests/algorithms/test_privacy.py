import json
import logging
import random
from collections import Counter

import dp_accounting
import numpy as np
import pytest
import torch
from algorithms_kit import assert_resumes_exactly, crash, mixed_job, problems
from torch import nn

import fedctl
from fedctl import FLModel
from support import Saved, Tensors, digits_job, events, job, read_lines, trainer


def private(privacy=None, **options):
    return {"type": "fedavg", "num_rounds": 4, "privacy": {"type": "gaussian", **(privacy or {})}, **options}


def accountant(*spent, delta=1e-5):
    direct = dp_accounting.rdp.RdpAccountant()
    for rate, noise, rounds in spent:
        direct.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), rounds)
    return pytest.approx(direct.get_epsilon(delta), rel=1e-12)


def unchanged(model, client):
    return model


class Sent:
    def __init__(self):
        self.tasks = []

    @fedctl.hookimpl
    def before_send(self, client, model):
        self.tasks.append((model.current_round, client))


@pytest.mark.parametrize("sampled", [2, 10])
def test_epsilon_is_the_accountants(sampled):
    workflow = private({"noise_multiplier": 1.3, "delta": 1e-6}, num_clients=sampled)
    history = fedctl.run(job(workflow=workflow, clients={"count": 10})).history
    for rounds in (1, 4):
        assert history[rounds - 1]["metrics"]["epsilon"] == accountant((sampled / 10, 1.3, rounds), delta=1e-6)


def test_a_replayed_round_is_paid_for_twice():
    crash(job(workflow=private(num_clients=1)), "run", round_=2)
    history = fedctl.resume("run").history
    assert [line["metrics"]["epsilon"] for line in history] == [accountant((0.5, 1, n)) for n in (1, 2, 4, 5)]


def test_lost_rounds_count_when_a_resume_adds_none():
    crash(job(workflow=private()), "run", round_=2)
    history = fedctl.resume("run", set={"workflow.num_rounds": 2}).history
    assert [line["metrics"]["epsilon"] for line in history] == [accountant((1, 1, n)) for n in (1, 3)]


def test_rounds_before_the_first_checkpoint_count_at_their_own_noise(tmp_path):
    crash(job(workflow=private()), "run", round_=0)
    with (tmp_path / "run/privacy.jsonl").open("a") as ledger:
        ledger.write('{"round": 1, "sampl')
    result = fedctl.resume("run", set={"workflow.privacy.noise_multiplier": 2})
    assert result.metrics["epsilon"] == accountant((1, 1, 1), (1, 2, 4))


@pytest.mark.parametrize("content", ["", "[]\n"])
def test_a_lost_ledger_stops_a_resume(tmp_path, content):
    crash(job(workflow=private()), "run", round_=2)
    (tmp_path / "run/privacy.jsonl").write_text(content)
    with pytest.raises(fedctl.JobError, match="epsilon is unknown"):
        fedctl.resume("run")


def test_changes_are_clipped_as_a_whole_and_count_equally():
    def train(model, client):
        a, b, weight = [(3e37, 4e37, 1000), (0.3, 0.4, 1), (5, 5, 0), (0, 0, 1)][client.index]
        return FLModel(params={"a": [float(a)], "b": [float(b)]}, num_samples=weight)

    workflow = private({"clip_norm": 2, "noise_multiplier": 1e-6}, num_rounds=1)
    model = {"type": Tensors, "a": [0.0], "b": [0.0]}
    params = fedctl.run(job(workflow=workflow, clients={"count": 4}, model=model, trainer=trainer(train))).model.params
    assert [params["a"].item(), params["b"].item()] == pytest.approx([1.5 / 4, 2 / 4], abs=1e-5)


def test_noise_is_gaussian_and_the_same_size_however_many_reply():
    workflow = private({"clip_norm": 3, "noise_multiplier": 2, "seed": 1}, num_clients=2, num_rounds=12)
    model = {"type": nn.Linear, "in_features": 300, "out_features": 300}
    spec = job(workflow=workflow, clients={"count": 50}, model=model, trainer=trainer(unchanged))
    fedctl.run(spec, plugins=[saved := Saved(), sent := Sent()])
    cohorts = Counter(round_ for round_, _ in sent.tasks)
    assert {0, 1, 2} <= {cohorts[round_] for round_ in range(1, 12)}
    noise = torch.stack([params["weight"].flatten() for params in saved.models]).diff(dim=0) / (3 * 2 / 2)
    assert noise.std(dim=1).tolist() == pytest.approx([1] * 11, abs=0.02)
    assert (noise.mean().item(), noise.pow(4).mean().item()) == pytest.approx((0, 3), abs=0.05)
    assert (noise.corrcoef() - torch.eye(11)).abs().max() < 0.02


def test_sampling_is_poisson_and_no_seed_reaches_it_or_the_noise():
    runs = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        spec = job(workflow=private(num_clients=10, num_rounds=100), clients={"count": 20}, trainer=trainer(unchanged))
        runs.append((fedctl.run(spec, plugins=[sent := Sent()]).model.params, sent.tasks))
    assert runs[0][0] != runs[1][0] and runs[0][1] != runs[1][1]
    sizes = [size for _, tasks in runs for size in Counter(round_ for round_, _ in tasks).values()]
    assert np.mean(sizes) == pytest.approx(10, abs=1) and np.var(sizes) == pytest.approx(5, abs=3)  # six sigma
    turns = Counter(client for _, tasks in runs for _, client in tasks)
    assert list(turns.values()) == pytest.approx([100] * 20, abs=45)


def test_each_client_of_a_large_population_is_drawn_alike():
    workflow = private({"seed": 0, "delta": 1e-7}, num_clients=100, num_rounds=10)
    fedctl.run(job(workflow=workflow, clients={"count": 10**6}, trainer=trainer(unchanged)), plugins=[sent := Sent()])
    tenths = np.bincount([(int(client[5:]) - 1) // 10**5 for _, client in sent.tasks])
    assert tenths.tolist() == pytest.approx([100] * 10, abs=35)


def test_a_seeded_run_resumes_exactly_and_claims_no_privacy():
    spec = digits_job(workflow=private({"seed": 1}, num_clients=3, server_optimizer="momentum"))
    whole, _ = assert_resumes_exactly(spec)
    assert whole.metrics["private"] is False and "epsilon" not in whole.metrics
    assert whole.metrics["nominal_epsilon"] == accountant((0.5, 1, 4))
    assert any("not private" in event["message"] for event in events(whole.path, "log"))


def test_the_runs_records_say_nothing_of_single_clients():
    result = fedctl.run(digits_job(workflow=private(num_clients=3)))
    assert set(result.metrics) == {"epsilon", "private", "test_loss", "test_accuracy"}
    for name in ("history.jsonl", "events.jsonl", "summary.json", "privacy.jsonl"):
        assert "site-" not in (result.path / name).read_text()
    assert not any((json.loads((result.path / "summary.json").read_text())["tasks"] or {}).values())
    assert len(read_lines(result.path / "privacy.jsonl")) == 4


def test_clients_own_test_data_is_not_scored():
    def data():
        examples = torch.utils.data.TensorDataset(torch.zeros(4, 64), torch.zeros(4, dtype=torch.int64))
        return [examples] * 6, [examples] * 6

    assert set(fedctl.run(digits_job(workflow=private(), data=data)).metrics) == {"epsilon", "private"}


def test_options_worked_out_from_the_data_are_refused():
    def data(scale: float | None = None):
        return {"train": torch.utils.data.TensorDataset(torch.zeros(9, 64), torch.zeros(9)), "resolved": {"scale": 2.0}}

    assert "data.scale" in problems(digits_job(workflow=private(), data=data))


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_buffers_and_counters_are_never_released(dtype):
    params = fedctl.run(mixed_job(private(), dtype=dtype)).model.params
    assert params["w"].dtype is getattr(torch, dtype) and params["w"].abs().sum() > 0
    assert (params["statistic"].item(), params["count"].item(), params["frozen"].tolist()) == (0, 0, [7, 7])


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10))


def test_batch_norm_is_refused_unless_it_stays_at_the_clients():
    spec = digits_job(workflow=private(), model=normed, data="digits")
    assert "2.running_mean" in problems(spec)["model"]
    params = fedctl.run(spec, set={"trainer.local_keys": ["2.*"]}).model.params
    assert not params["2.running_mean"].any()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("workflow.aggregator", "median"),
        ("workflow.min_responses", 2),
        ("workflow.aggregation_weights", {"site-1": 5}),
        ("workflow.privacy.delta", 0.2),
        ("workflow.privacy.noise_multiplier", 0),
        ("clients.sampler", "group"),
        ("clients.dropout", 0.1),
        ("clients.reply_delay", [1, 2, 3, 4, 5, 6]),
        ("data.holdout", 0.2),
        ("evaluate.best", "train_loss"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(path, value):
    with pytest.raises(fedctl.SpecError) as refusal:
        fedctl.run(digits_job(workflow=private()), set={path: value})
    assert [problem.path for problem in refusal.value.errors] == [path]


class FirstClient:
    @fedctl.hookimpl
    def sample_clients(self):
        return ["site-1"]


def test_a_sampling_hook_is_refused():
    assert "Poisson" in problems(job(workflow=private(), plugins=[FirstClient]))["plugins"]


class RealSites(fedctl.LocalExecutor):
    wall_clock = True


def test_a_seed_is_refused_for_real_sites():
    assert "workflow.privacy.seed" in problems(job(workflow=private({"seed": 0}), executor=RealSites))


def test_the_hosts_logging_is_left_alone(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    fedctl.run(job(workflow=private(num_clients=1, num_rounds=1)))
    assert logging.root.handlers == []
