"""A reported number is the number, and what cannot be computed is named."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedctl
from fedctl import FLModel
from support import digits_job, events, job, trainer, workflow


def warnings_of(result):
    return [event["message"] for event in events(result.path, "log") if event["level"] == "warning"]


def reporting(metrics_of, **fields):
    """A trainer that reports the same in training and in evaluation."""

    def turn(model, client):
        own = {name: field(client) for name, field in fields.items()}
        return FLModel(params=model.params, metrics=metrics_of(model, client), **{"num_samples": 1, **own})

    return trainer(turn, evaluate=turn)


def rows(count=8):
    return TensorDataset(torch.arange(float(count))[:, None], torch.arange(count) % 2)


HELD_OUT = {"type": rows, "count": 12, "holdout": 0.5}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_clients_metric_that_is_not_finite_leaves_the_mean_of_the_others(bad):
    scores = reporting(lambda model, client: {"loss": [4, bad, 2][client.index] / (model.current_round + 1)})
    spec = job(clients={"count": 3}, trainer=scores, data=HELD_OUT, stop={"metric": "test_loss", "at_most": 1})
    result = fedctl.run(spec)
    assert [line["metrics"] for line in result.history] == [{"loss": n, "test_loss": n} for n in (3, 1.5, 1)]
    assert json.loads((result.path / "summary.json").read_text())["best"]["round"] == 2
    assert [f"loss is {bad} at site-2" in warning for warning in warnings_of(result)] == [True]


def test_a_metric_that_nobody_could_compute_is_named():
    result = fedctl.run(job(trainer=reporting(lambda model, client: {"auc": math.nan, "per_class": [0.5, 1.0]})))
    assert result.metrics == {"auc": None}
    assert any("auc has no finite value" in warning for warning in warnings_of(result))
    assert any("per_class is left out" in warning for warning in warnings_of(result))


def test_a_chunk_of_the_test_set_without_a_number_spoils_the_whole():
    scores = reporting(lambda model, client: {"loss": math.nan if 0 in client.data.indices else 1.0})
    scores.evaluation_chunk = 2
    result = fedctl.run(job(trainer=scores, data={"type": lambda: (rows(), rows())}))
    assert result.metrics["test_loss"] is None
    assert any("test_loss has no finite value" in warning for warning in warnings_of(result))


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list, lambda value: torch.tensor([value])])
def test_a_metric_of_one_element_is_a_number(wrap):
    scores = reporting(lambda model, client: {"dice": wrap([0.25 + 0.5 * client.index])})
    assert fedctl.run(job(trainer=scores, data=HELD_OUT)).metrics == {"dice": 0.5, "test_dice": 0.5}


def test_a_workflows_own_metric_of_one_element_can_pick_the_best_model():
    def run(self):
        for number in self.rounds(3):
            self.save_model(FLModel(params=self.load_model().params, metrics={"dice": torch.tensor([number % 2])}))

    path = fedctl.run(job(workflow=workflow(run), evaluate={"best": "dice"})).path
    assert json.loads((path / "summary.json").read_text())["best"] == {"round": 1, "metric": "dice", "value": 1}


@pytest.mark.parametrize(("name", "metric"), [("fedavg", "test_accuracy"), ("cross_site", "global_accuracy")])
def test_metrics_are_pooled_by_their_own_weights(name, metric):
    """Of the tokens that count, 1 of 1, 0 of 3 and none of none are right."""
    scores = reporting(
        lambda model, client: {"accuracy": [1.0, 0.0, math.nan][client.index]},
        metric_weights=lambda client: {"accuracy": [1, 3, 0][client.index]},
    )
    result = fedctl.run(job(workflow=name, clients={"count": 3}, trainer=scores, data=HELD_OUT))
    assert (result.metrics["accuracy"], result.metrics[metric], warnings_of(result)) == (0.25, 0.25, [])


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        *((name, 1) for name in ("consensus_distance", "test_mae", "val_RMSE", "perplexity", "dice_loss")),
        *((name, 3) for name in ("accuracy", "test_f1_macro", "loss_weighted_accuracy", "dice_score")),
    ],
)
def test_the_best_model_goes_by_the_metrics_direction(metric, best):
    def run(self):
        for number in self.rounds(3):
            self.save_model(FLModel(params=self.load_model().params, metrics={metric: [2, 1, 3][number]}))

    path = fedctl.run(job(workflow=workflow(run), evaluate={"best": metric})).path
    assert json.loads((path / "summary.json").read_text())["best"]["value"] == best


@pytest.mark.parametrize("metric", ["gap", "score", "neg_mean_squared_error", "loss_reduction", "accuracy_std"])
def test_an_unknown_direction_is_asked_for(metric):
    with pytest.raises(fedctl.SpecError, match=r'evaluate.best: .*"mode": "min"'):
        fedctl.make_plan(job(evaluate={"best": metric}))
    fedctl.make_plan(job(evaluate={"best": metric}, stop={"metric": metric, "at_most": 0})).close()


class Jittered(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.randn(3) + index % 2, index % 2


@pytest.mark.parametrize("data", [{"type": Jittered, "holdout": 0.5}, {"type": lambda: (Jittered(), Jittered())}])
def test_augmentation_does_not_move_the_score_of_a_model_that_stands_still(data):
    still = {"type": "supervised", "optimizer": {"type": "sgd", "lr": 0}}
    history = fedctl.run(job(model={"type": "mlp", "sizes": [3, 2]}, data=data, trainer=still)).history
    assert len({line["metrics"]["test_loss"] for line in history}) == 1
    assert len({line["metrics"]["train_loss"] for line in history}) == len(history)


X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = X.argmax(1)
SHARES = slice(0, 10), slice(10, 40)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)).double()


def personal_job(name="fedavg", **options):
    data = {"type": lambda: ([TensorDataset(X[rows], Y[rows]) for rows in SHARES], TensorDataset(X[40:], Y[40:]))}
    supervised = {"type": "supervised", "local_keys": ["1.*"], "optimizer": {"type": "sgd", "lr": 0.5}, **options}
    return job(workflow={"type": name, "num_rounds": 1}, model=net, data=data, trainer=supervised)


def trained_alone():
    modules = [net() for _ in SHARES]
    for module, rows in zip(modules, SHARES, strict=True):
        F.cross_entropy(module(X[rows]), Y[rows]).backward()
        torch.optim.SGD(module.parameters(), lr=0.5).step()
    return modules


@pytest.mark.parametrize("chunk", [None, 7])
def test_with_local_keys_the_clients_own_models_are_scored_on_the_test_set(chunk):
    from fedctl_plugins.supervised.trainer import Supervised

    class OwnEvaluation(Supervised):
        evaluation_chunk = chunk

        def evaluate(self, model, client):
            inputs, labels = client.test_data.tensors
            assert torch.equal(model.params["1.bias"], client.module[1].bias)
            return FLModel(metrics={"loss": F.cross_entropy(client.module(inputs), labels).item()})

    for kind in ("supervised", OwnEvaluation):
        result, modules = fedctl.run(personal_job(type=kind)), trained_alone()
        for module in modules:
            module[0].load_state_dict({name: result.model.params[f"0.{name}"] for name in ("weight", "bias")})
        first, second = (F.cross_entropy(module(X[40:]), Y[40:]).item() for module in modules)
        assert result.metrics["test_loss"] == pytest.approx(0.25 * first + 0.75 * second, rel=1e-9)


def test_a_model_saved_for_a_client_holds_its_local_tensors():
    run = fedctl.run(personal_job("cross_site")).path
    for name, module in zip(("site-1", "site-2"), trained_alone(), strict=True):
        saved = safetensors.torch.load_file(run / "models" / f"{name}.safetensors")
        torch.testing.assert_close(saved, dict(module.state_dict()))


@pytest.mark.parametrize("through", ["module", "params", "difference"])
def test_any_trainers_local_tensors_follow_their_client(through):
    def train(model, client):
        tensors = client.module.state_dict() if through == "module" else dict(model.params)
        metrics = {client.name: tensors["own"].item()}
        if through == "difference":
            return FLModel("DIFF", {"own": torch.tensor([client.index + 1.0]), "w": torch.zeros(1)}, metrics=metrics)
        tensors["own"] += client.index + 1
        return FLModel(params=tensors, metrics=metrics)

    keeper = trainer(train)
    keeper.local_keys = ["own"]
    result = fedctl.run(job(model={"type": "support:Tensors", "w": [0], "own": [0]}, trainer=keeper))
    assert (result.metrics, result.model.params["own"].item()) == ({"site-1": 4, "site-2": 8}, 0)


@pytest.mark.parametrize(
    ("sections", "examples"),
    [
        ({}, 1437),
        ({"trainer.epochs": 10}, 14370),
        ({"trainer.steps": 3}, 3 * 32),
        ({"trainer.steps": 46}, 1437 + 32),
        ({"clients.config": {"site-1": {"trainer": {"epochs": 2}}}}, 2 * 1437),
        ({"filters": [{"type": "top_k", "fraction": 0.01}, "quantize"]}, 1437),
        ({"workflow.type": "scaffold"}, 1437),
        ({"workflow.type": "scaffold", "filters": ["top_k"]}, 1437),
    ],
    ids=str,
)
def test_the_device_clock_follows_bytes_and_steps(sections, examples):
    clients = {"count": 1, "reply_delay": {"type": "device", "computation": 2, "communication": 100}}
    result = fedctl.run(digits_job(clients=clients), set={**sections, "workflow.num_rounds": 1})
    travelled = sum(events(result.path, name)[0]["bytes"] for name in ("task_sent", "result_received"))
    assert result.history[0]["time"] == pytest.approx(3 * examples * 0.002 + travelled * 8 / 100_000)


def test_the_device_clock_follows_a_tasks_own_epochs():
    def run(self):
        self.send_model_and_wait(data=FLModel(params=self.load_model().params, meta={"trainer": {"epochs": 2}}))
        self.save_model(self.load_model())

    clients = {"count": 1, "reply_delay": {"type": "device", "computation": 1, "model_size": 0}}
    [line] = fedctl.run(digits_job(workflow=workflow(run), clients=clients)).history
    assert line["time"] == pytest.approx(3 * 2 * 1.437)
