"""The trainer's loss and accuracy are those of one pass over the whole set, whatever the batches."""

import functools

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import assert_weights, batches, fedavg, integers, logged, normal, run, seeded, split
from torch import nn

from fedctl import Component, FLModel
from fedctl_plugins.supervised import trainer
from fedctl_plugins.supervised.trainer import Supervised

X, Y = normal(48, 5), integers(3, 48)
WEIGHTS = [0.1, 1.0, 7.3]
linear = seeded(lambda: nn.Linear(5, 3))
both_paths = pytest.mark.parametrize("cohort", [1, 2])


def exactly(value):
    return pytest.approx(float(value), rel=1e-11)


@pytest.fixture
def small_chunks(monkeypatch):
    """Cut the central test set into several pieces, as a large one is."""
    monkeypatch.setattr(trainer, "_CHUNK_EXAMPLES", 10)


def masked_by_hand(scores, labels):
    is_real = labels != 0
    return (F.cross_entropy(scores, labels, reduction="none") * is_real).sum() / is_real.sum()


@pytest.mark.parametrize(
    "loss",
    [
        {"type": "cross_entropy", "ignore_index": 0},
        {"type": "nll", "ignore_index": 0},
        {"type": "torch.nn:CrossEntropyLoss", "ignore_index": 0},
        {"type": "torch.nn.functional:cross_entropy", "ignore_index": 0},
        {"type": lambda scores, labels: F.cross_entropy(scores, labels, ignore_index=0)},
    ],
)
def test_accuracy_leaves_out_the_ignored_label(loss):
    # The model predicts its input: all of the padding, and three of the six real tokens.
    labels = torch.tensor([[1, 2, 0, 0, 0], [2, 0, 0, 0, 0], [1, 1, 2, 0, 0]])
    guesses = torch.tensor([[1, 1, 0, 0, 0], [2, 0, 0, 0, 0], [2, 1, 1, 0, 0]])
    rows = F.one_hot(guesses).double().transpose(1, 2), labels
    result = run(seeded(lambda: nn.PReLU(init=1.0)), [rows], rows, lr=0, batch_size=2, loss=loss)
    assert result.metrics["test_accuracy"] == 0.5


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("batch_size", [1, 4, 1000])
@pytest.mark.parametrize("order", [Y.argsort(), torch.arange(48)], ids=["sorted", "mixed"])
def test_class_weights_give_one_loss_in_any_batches(batch_size, order):
    rows = X[order], Y[order]
    loss = {"type": "cross_entropy", "weight": WEIGHTS}
    result = run(linear, split(rows, 13, 35), rows, lr=0, batch_size=batch_size, loss=loss)
    whole = F.cross_entropy(linear()(X), Y, torch.tensor(WEIGHTS, dtype=torch.float64)).detach()
    assert result.metrics["test_loss"] == exactly(whole)
    assert result.metrics["train_loss"] == exactly(whole)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(F.cross_entropy, weight=torch.tensor(WEIGHTS).double(), ignore_index=1),
        functools.partial(F.cross_entropy, weight=torch.tensor(WEIGHTS).double(), label_smoothing=0.2),
        functools.partial(F.cross_entropy, weight=torch.tensor([0.0, 1, 2]).double()),
        lambda scores, labels: 2 * F.nll_loss(scores.log_softmax(1), labels, torch.tensor(WEIGHTS).double()),
        masked_by_hand,
    ],
    ids=["ignoring", "smoothed", "weightless class", "scaled", "masked by hand"],
)
def test_a_users_own_weighted_loss_is_pooled_as_one_pass(loss):
    rows = X[Y.argsort()], Y[Y.argsort()]
    result = run(linear, split(rows, 22, 26), rows, lr=0, batch_size=4, loss={"type": lambda x, y: loss(x, y)})
    whole = loss(linear()(X), Y).detach()
    assert result.metrics["test_loss"] == exactly(whole)
    assert result.metrics["train_loss"] == exactly(whole)


@pytest.mark.usefixtures("small_chunks")
@both_paths
@pytest.mark.parametrize("unlabelled", [slice(4, 8), slice(0, 12), slice(24, 48)], ids=["batch", "chunk", "client"])
def test_rows_without_labels_count_for_nothing(cohort, unlabelled):
    labels = Y.clone()
    labels[unlabelled] = -100
    shards = split((X, labels), 24, 24)
    still = run(linear, shards, (X, labels), lr=0, batch_size=4, cohort=cohort)
    scores, is_real = linear()(X).detach(), labels != -100
    assert still.metrics["train_loss"] == exactly(F.cross_entropy(scores, labels))
    assert still.metrics["test_loss"] == exactly(F.cross_entropy(scores, labels))
    assert still.metrics["test_accuracy"] == exactly((scores.argmax(1) == labels)[is_real].double().mean())
    assert_weights(run(linear, shards, batch_size=4, cohort=cohort), fedavg(linear, shards))


def test_a_client_without_any_label_is_named():
    shards = [(X, Y), (X, torch.full_like(Y, -100))]
    assert any("no train_loss" in line for line in logged(run(linear, shards), "warning"))


def ranking_loss(scores, values):
    """Each row is compared with all the others of its batch."""
    return F.softplus((scores - scores.T) * (values[:, None] - values).sign()).sum() / len(values)


class SpreadOfErrors(nn.MSELoss):
    def forward(self, scores, values):
        return (scores.flatten() - values.flatten()).std()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("loss", [ranking_loss, SpreadOfErrors])
def test_a_loss_that_is_no_mean_over_rows_keeps_the_jobs_batches(loss):
    model, rows = seeded(lambda: nn.Linear(5, 1)), (X, normal(48, seed=3))
    result = run(model, [rows], rows, lr=0, batch_size=4, loss={"type": loss})
    function = loss() if isinstance(loss, type) else loss
    each = [function(model()(x), y).item() for x, y in batches(rows, 4)]
    assert result.metrics["test_loss"] == exactly(sum(each) / len(each))


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def test_a_model_that_mixes_its_rows_keeps_the_jobs_batches():
    model = seeded(lambda: Centred(5, 3))
    scores = torch.cat([model()(x) for x in X.split(4)]).detach()
    result = run(model, [(X, Y)], (X, Y), lr=0, batch_size=4)
    assert result.metrics["test_loss"] == exactly(F.cross_entropy(scores, Y))


class WithMedian(Supervised):
    def evaluate(self, model, client):
        x, y = client.test_data.tensors
        losses = F.cross_entropy(client.module(x), y, reduction="none")
        metrics = {**super().evaluate(model, client).metrics, "median": losses.median().item(), "rows": len(x)}
        return FLModel(metrics=metrics, num_samples=len(x))


@pytest.mark.usefixtures("small_chunks")
def test_a_subclasss_own_evaluate_sees_the_whole_set():
    result = run(linear, [(X, Y)], (X, Y), lr=0, batch_size=4, type=WithMedian)
    losses = F.cross_entropy(linear()(X), Y, reduction="none").detach()
    assert result.metrics["test_rows"] == 48
    assert result.metrics["test_median"] == exactly(losses.median())
    assert result.metrics["test_loss"] == exactly(losses.mean())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("loss", "function"),
    [
        ({"type": "cross_entropy", "weight": WEIGHTS}, F.cross_entropy),
        ({"type": "nll", "weight": WEIGHTS}, F.nll_loss),
        (Component(lambda x, y: F.cross_entropy(x, y, torch.tensor([0.125, 1, 7]))), None),
        ({"type": "bce_with_logits", "pos_weight": WEIGHTS}, F.binary_cross_entropy_with_logits),
    ],
    ids=["cross_entropy", "nll", "own", "bce_with_logits"],
)
def test_class_weights_take_the_models_precision(dtype, loss, function):
    def model():
        return linear().to(dtype)

    def weighted(module, x, y):
        if function is None:
            return F.cross_entropy(module(x), y, torch.tensor([0.125, 1, 7], dtype=dtype))
        return function(module(x), y, **{"pos_weight" if is_binary else "weight": torch.tensor(WEIGHTS, dtype=dtype)})

    is_binary = function is F.binary_cross_entropy_with_logits
    shards = [(X[:12].to(dtype), F.one_hot(Y[:12]).to(dtype) if is_binary else Y[:12])]
    result = run(model, shards, shards[0], batch_size=4, loss=loss)
    assert_weights(result, fedavg(model, shards, loss=weighted), tolerance=8 * torch.finfo(dtype).eps)
