"""The trainer against values worked out by hand, on both paths."""

import pytest
import torch
import torch.nn.functional as F
from supervised_kit import Federation, labelled
from torch import nn
from torch.utils.data import TensorDataset

from fedctl import Component, Shard
from fedctl_plugins.supervised.schedules import Cosine, Exponential, Step
from fedctl_plugins.supervised.trainer import Supervised

both_paths = pytest.mark.parametrize("cohort", [1, 2])


def slope(gradient, lr=1.0, momentum=0.0, **options):
    """One weight, starting at 0, whose loss always has this gradient."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    data = TensorDataset(torch.full((8, 1), gradient), torch.zeros(8))
    optimizer = Component(torch.optim.SGD, lr=lr, momentum=momentum)
    federation = Federation(
        module, data, (4, 4), loss=Component(lambda out, _: out.mean()), optimizer=optimizer, **options
    )
    assert federation.resolved == {"cohort": options["cohort"]}
    return federation


def weight(params):
    return params.read()["weight"].item()


@both_paths
def test_fedprox_adds_mu_times_the_distance(cohort):
    # The first step moves the weight by 3, so the second has an extra gradient of 0.3.
    result = slope(-3.0, steps=2, proximal_mu=0.1, cohort=cohort).train()[0]
    assert weight(result.params) == pytest.approx(6 - 0.3)


@both_paths
def test_clipping_and_schedule(cohort):
    federation = slope(-3.0, clip_grad_norm=0.5, schedule=Component(Exponential, gamma=0.5), cohort=cohort)
    assert weight(federation.train(current_round=2)[0].params) == pytest.approx(0.5 * 0.25, rel=1e-5)


@both_paths
@pytest.mark.parametrize(("momentum", "distance"), [(0.0, 0.3), (0.5, 0.425)])
def test_scaffold_learns_the_clients_gradient(cohort, momentum, distance):
    federation = slope(2.0, lr=0.1, momentum=momentum, steps=3, cohort=cohort)
    extras = {"control": federation.params.like({"weight": torch.tensor([[0.5]])})}
    first, second = federation.train(extras=extras)[0], federation.train(extras=extras)[0]
    assert (weight(first.params), weight(second.params)) == pytest.approx((-2.5 * distance, -0.5 * distance))
    deltas = weight(first.extras["control_delta"]), weight(second.extras["control_delta"])
    assert deltas == pytest.approx((2, 0), abs=1e-5)


@both_paths
def test_overrides_apply_to_one_turn(cohort):
    federation = slope(-1.0, steps=3, cohort=cohort)
    overridden = federation.train(meta={"trainer": {"epochs": 2, "optimizer": {"lr": 0.1}}})[0]
    assert (weight(overridden.params), weight(federation.train()[0].params)) == pytest.approx((0.2, 3))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [({"epoch": 2}, "epochs"), ({"epochs": 0}, "greater than 0"), ({"cohort": 3}, "cannot change"), (3, "must map")],
)
def test_bad_overrides_are_errors(changes, complaint):
    error = slope(1.0, cohort=2).train(meta={"trainer": changes})[0]
    assert isinstance(error, ValueError) and "meta['trainer']" in str(error) and complaint in str(error)


@both_paths
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_train_loss_is_a_mean_over_examples(cohort, reduction):
    module, data = nn.Linear(6, 4), labelled(6)
    options = {
        "optimizer": Component(torch.optim.SGD, lr=0.0),
        "loss": Component(nn.CrossEntropyLoss, reduction=reduction),
    }
    federation = Federation(module, data, epochs=3, cohort=cohort, **options)
    result, expected = federation.train()[0], F.cross_entropy(module(data[:14][0]), data[:14][1]).item()
    assert result.metrics == {"train_loss": pytest.approx(expected)} and result.num_samples == 14
    assert federation.evaluate().metrics["test_loss"] == pytest.approx(expected)


@both_paths
def test_a_client_without_data_returns_the_model_unchanged(cohort):
    federation = Federation(nn.Linear(6, 4), labelled(6), sizes=(5, 0), cohort=cohort)
    result = federation.train()[1]
    assert result.params == federation.params and result.num_samples == 0 and not result.metrics
    assert federation.evaluate(1).num_samples == 0


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}])
def test_the_ordinary_loop_is_plain_pytorch(options):
    module, data = nn.Linear(6, 4), labelled(6)
    component = Component(torch.optim.SGD, lr=0.05, **options)
    result = Federation(module, data, shuffle=False, optimizer=component, cohort=1).train()[0]
    optimizer = component.build(module.parameters())
    for x, y in zip(*(tensor.split(4) for tensor in data[:14]), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(module(x), y).backward()
        optimizer.step()
    assert result.params == module.state_dict()


def test_each_pass_visits_every_example_in_a_new_order():
    class Watched(list):
        def __getitem__(self, index):
            seen.append(index)
            return torch.zeros(6), 0

    seen = []
    Federation(nn.Linear(6, 4), Watched(), sizes=(10,), epochs=2, cohort=1).train()
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)]
)
def test_evaluation_prefers_test_data_and_uses_eval_mode(pool):
    module = nn.Sequential(nn.Conv2d(1, 3, 3), pool, nn.Dropout(), nn.Flatten(), nn.LazyLinear(4)).eval()
    test = labelled(1, 9, 10, count=301)
    x, y = test.tensors
    expected = {
        "test_loss": F.cross_entropy(module(x), y).item(),
        "test_accuracy": int((module(x).argmax(1) == y).sum()) / 301,
    }
    result = Federation(module.train(), test, cohort=1).evaluate(test_data=Shard(test, torch.arange(301).numpy()))
    assert result.metrics == pytest.approx(expected) and result.num_samples == 301


@pytest.mark.parametrize("shape", [(200,), (2, 200)])
def test_wide_layers_are_evaluated_as_torch_would(shape):
    module = nn.Sequential(nn.Linear(200, 300), nn.Linear(300, 200, bias=False), nn.Flatten())
    test = labelled(*shape, count=301)
    x, y = test.tensors
    metrics = Federation(module, test, (301,), cohort=1, batch_size=128).evaluate().metrics
    assert metrics["test_loss"] == pytest.approx(F.cross_entropy(module(x), y).item())


def test_regression_has_no_accuracy_and_never_broadcasts():
    module, x = nn.Linear(6, 1), labelled(6).tensors[0]
    expected = (module(x[:14])[:, 0] - x[:14, 0]).square().mean().item()
    federation = Federation(module, TensorDataset(x, x[:, 0].double()))
    assert federation.evaluate().metrics == {"test_loss": pytest.approx(expected)}
    error = Federation(nn.Linear(6, 4), TensorDataset(x, x[:, 0])).train()[0]
    assert isinstance(error, ValueError) and "shape" in str(error)


def test_binary_and_per_token_accuracy():
    scores = torch.tensor([[2.0], [-1.0], [1.0], [-3.0]])
    identity = nn.PReLU(init=1.0)
    binary = TensorDataset(scores, torch.tensor([1, 0, 0, 0]))
    assert (
        Federation(identity, binary, (4,), loss=Component(nn.BCEWithLogitsLoss)).evaluate().metrics["test_accuracy"]
        == 0.75
    )
    sequences = TensorDataset(torch.eye(3)[torch.tensor([[0, 1], [2, 2]])], torch.tensor([[0, 1], [1, -100]]))
    assert Federation(identity, sequences, (2,)).evaluate().metrics["test_accuracy"] == pytest.approx(2 / 3)


def test_a_batch_without_a_target_says_so():
    error = Federation(nn.Linear(6, 4), [{"image": torch.zeros(6)}] * 4, sizes=(4,)).train()[0]
    assert isinstance(error, ValueError) and "no target" in str(error)


def test_conflicting_options_are_refused():
    with pytest.raises(ValueError, match="not both"):
        Supervised(epochs=1, steps=1)
    with pytest.raises(ValueError, match="either"):
        Step()


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Exponential(0.25, every=2), [1, 0.5, 0.25, 0.125]),
        (Exponential(0.25, every=2, staircase=True), [1, 1, 0.25, 0.25]),
        (Step(every=3), [1, 1, 1, 0.1]),
        (Step(milestones=(1, 3), gamma=0.5), [1, 0.5, 0.5, 0.25]),
        (Cosine(rounds=2, floor=0.2), [1, 0.6, 0.2, 0.2]),
        (Cosine(warmup=1), [0.5, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, factors):
    assert [schedule(current_round, 4) for current_round in range(4)] == pytest.approx(factors)
