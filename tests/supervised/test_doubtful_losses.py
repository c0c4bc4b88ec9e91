"""A loss or a model that would train, or score, something other than it seems to."""

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import assert_weights, fedavg, integers, logged, normal, run, seeded, split
from torch import nn

import fedctl

X, CLASSES, VALUES = normal(24, 5), integers(3, 24), normal(24, seed=3)
both_paths = pytest.mark.parametrize("cohort", [1, 2])
refused = (fedctl.SpecError, fedctl.JobError)


def linear(outputs):
    return seeded(lambda: nn.Linear(5, outputs))


def shards(targets):
    return split((X, targets), 12, 12)


@both_paths
@pytest.mark.parametrize("targets", [CLASSES % 2 + 1, CLASSES % 2 * 2 - 1])
def test_a_binary_loss_refuses_targets_beyond_0_and_1(targets, cohort):
    with pytest.raises(refused, match="from 0 to 1"):
        run(linear(1), shards(targets), loss="bce_with_logits", cohort=cohort)


def test_label_smoothing_with_a_class_that_weighs_nothing_is_refused():
    weights = [0.0, 1.0, 2.0]
    assert F.cross_entropy(torch.zeros(1, 3), torch.tensor([0]), torch.tensor(weights), label_smoothing=0.1).isnan()
    loss = {"type": "cross_entropy", "weight": weights, "label_smoothing": 0.1}
    with pytest.raises(refused, match="class weight of 0"):
        run(linear(3), shards(CLASSES), loss=loss)
    assert run(linear(3), shards(CLASSES), loss=loss, edition=1).metrics["train_loss"] > 0


class WithHead(nn.Module):
    def __init__(self, frozen: bool):
        super().__init__()
        self.head = nn.Parameter(torch.eye(3, dtype=torch.float64), requires_grad=not frozen)

    def forward(self, embeddings, labels):
        return F.cross_entropy(embeddings @ self.head, labels)


def test_a_loss_with_weights_to_train_is_refused():
    with pytest.raises(refused, match="trainable weight 'head'"):
        run(linear(3), shards(CLASSES), loss={"type": WithHead, "frozen": False})
    result = run(linear(3), shards(CLASSES), batch_size=4, loss={"type": WithHead, "frozen": True})
    assert_weights(result, fedavg(linear(3), shards(CLASSES)))


@both_paths
@pytest.mark.parametrize("loss", [lambda p, y: ((p - y) ** 2).mean(), lambda p, y: F.l1_loss(p, y.double())])
def test_a_users_loss_may_not_compare_each_prediction_with_all_targets(loss, cohort):
    with pytest.raises(refused, match="each with all"):
        run(linear(1), shards(VALUES), loss={"type": loss}, cohort=cohort)


@both_paths
def test_a_users_loss_may_compare_pairs_on_purpose(cohort):
    def ranking(scores, values):
        return ((scores - scores[:, 0]) - (values[:, None] - values)).square().mean()

    result = run(linear(1), shards(VALUES), batch_size=4, loss={"type": ranking}, cohort=cohort)
    assert_weights(result, fedavg(linear(1), shards(VALUES), loss=lambda module, x, y: ranking(module(x), y)))


def test_outputs_that_are_no_class_scores_get_no_accuracy():
    def ordinal(logits, levels):
        return F.binary_cross_entropy_with_logits(logits, (levels[:, None] > torch.arange(2)).double())

    result = run(linear(2), shards(CLASSES), (X, CLASSES.sort().values), batch_size=4, loss={"type": ordinal})
    assert result.metrics.keys() == {"train_loss", "test_loss"}


class Unsure(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if self.training else torch.nan)


@pytest.mark.parametrize(("outputs", "loss"), [(3, "cross_entropy"), (1, "bce_with_logits")])
def test_nan_is_no_right_answer(outputs, loss):
    result = run(seeded(lambda: Unsure(5, outputs)), shards(CLASSES % 2), (X, CLASSES * 0), loss=loss)
    assert result.metrics["test_accuracy"] == 0


class WithAuxiliaryHead(nn.Linear):
    def forward(self, x):
        return (super().forward(x), x[:, :3]) if self.training else super().forward(x)


def test_a_model_may_drop_its_other_outputs_in_evaluation():
    result = run(seeded(lambda: WithAuxiliaryHead(5, 3)), shards(CLASSES), (X, CLASSES), output=0)
    assert result.metrics == run(linear(3), shards(CLASSES), (X, CLASSES)).metrics


class WithTeacher(nn.Linear):
    def __init__(self, rate):
        super().__init__(5, 3)
        self.teacher = nn.Parameter(torch.zeros(3, 5), requires_grad=False)
        self.rate = rate

    def forward(self, x):
        self.teacher.data.lerp_(self.weight.data, self.rate)
        return super().forward(x)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_frozen_weight_that_a_turn_changes_is_named(rate):
    warnings = logged(run(seeded(lambda: WithTeacher(rate)), shards(CLASSES)), "warning")
    assert any("changed 'teacher'" in warning for warning in warnings) == bool(rate)
