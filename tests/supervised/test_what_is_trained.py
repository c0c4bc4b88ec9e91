"""The trainer trains what the user meant, and refuses where it cannot tell."""

import contextlib
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import assert_weights, fedavg, fresh, integers, logged, normal, run, seeded, split, was_stacked
from torch import nn
from torch.utils.data import StackDataset

import fedctl

X, Y = normal(24, 5), integers(3, 24)
SHARDS = split((X, Y), 12, 12)
both_paths = pytest.mark.parametrize("cohort", [1, 2])
refused = (fedctl.SpecError, fedctl.JobError)


def float32_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def autocast_loss(module, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(module(x.float()), y)


@pytest.mark.parametrize(("cohort", "tolerance"), [(1, 1e-6), (2, 1e-2)])
@pytest.mark.parametrize("is_caller_in_autocast", [False, True])
def test_autocast_learns_in_the_callers_process(cohort, tolerance, is_caller_in_autocast):
    expected = fedavg(float32_net, SHARDS, rounds=2, loss=autocast_loss, lr=0.5)
    with torch.autocast("cpu") if is_caller_in_autocast else contextlib.nullcontext():
        result = run(float32_net, SHARDS, rounds=2, lr=0.5, batch_size=4, autocast=True, cohort=cohort)
    assert_weights(result, expected, tolerance)


@pytest.mark.parametrize(("cohort", "workers"), [(1, 0), (2, 0), (2, 1)])
def test_the_callers_autocast_neither_reaches_a_job_nor_is_lost(cohort, workers):
    shards = split((X.float(), Y), 12, 12)
    with torch.autocast("cpu", torch.float16):
        result = run(float32_net, shards, rounds=2, batch_size=4, cohort=cohort, workers=workers)
        assert float32_net()(X.float()).dtype is torch.float16
    assert not torch.is_autocast_enabled("cpu")
    assert_weights(result, fedavg(float32_net, shards, rounds=2), 1e-6)


Parts = namedtuple("Parts", ["features", "scores"])


class TwoOutputs(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.body = nn.Linear(5, 7)
        self.head = nn.Linear(7, 3)
        self.wrap = wrap

    def forward(self, x):
        features = self.body(x)
        return self.wrap(features, self.head(features))


def two_outputs(wrap=lambda *parts: parts):
    return seeded(lambda: TwoOutputs(wrap))


def as_dict(features, scores):
    return {"features": features, "scores": scores}


@both_paths
@pytest.mark.parametrize("wrap", [lambda *parts: parts, lambda *parts: [*parts[::-1]], Parts, as_dict])
def test_two_outputs_that_could_both_be_the_prediction_are_refused(wrap, cohort):
    with pytest.raises(refused, match=r"trainer\.output") as caught:
        run(two_outputs(wrap), SHARDS, cohort=cohort)
    assert "Traceback" not in str(caught.value)


@both_paths
@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda *parts: parts, 1),
        (lambda *parts: parts, -1),
        (Parts, "scores"),
        (as_dict, "scores"),
        (lambda features, scores: {"features": features, "logits": scores}, None),
        (lambda features, scores: (features.sum(0), scores), None),
    ],
)
def test_output_picks_the_prediction(wrap, output, cohort):
    result = run(two_outputs(wrap), SHARDS, (X, Y), batch_size=4, output=output, cohort=cohort)
    only_scores = two_outputs(lambda _, scores: scores)
    expected = fedavg(only_scores, SHARDS)
    assert_weights(result, expected)
    is_right = fresh(only_scores, expected)(X).argmax(1) == Y
    assert result.metrics["test_accuracy"] == is_right.sum().item() / 24


def test_an_output_that_the_model_lacks_is_refused():
    with pytest.raises(refused, match=r"trainer\.output.*is 2, but the model returns"):
        run(two_outputs(), SHARDS, output=2)


@both_paths
def test_edition_1_takes_the_first_output(cohort):
    result = run(two_outputs(), SHARDS, batch_size=4, cohort=cohort, edition=1)
    assert_weights(result, fedavg(two_outputs(lambda features, _: features), SHARDS))


TOKENS = integers(7, 16, 5)
TEXTS = [StackDataset(input_ids=rows, labels=rows) for rows in TOKENS.split(8)]


def next_token_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def padded_loss(logits, labels):
    """As Hugging Face shifts: the labels move, and the last position is ignored."""
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())


def written_out_loss(logits, labels):
    return -logits[:, :-1].log_softmax(2).gather(2, labels[:, 1:, None]).mean()


class Causal(nn.Module):
    def __init__(self, own_loss, as_tuple):
        super().__init__()
        self.table = nn.Embedding(7, 7)
        self.own_loss = own_loss
        self.as_tuple = as_tuple

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        loss = self.own_loss(logits, labels)
        return (loss, logits) if self.as_tuple else {"loss": loss, "logits": logits}


def causal(own_loss=next_token_loss, as_tuple=False):
    return seeded(lambda: Causal(own_loss, as_tuple))


def trained_on(loss):
    shards = split((TOKENS,), 8, 8)
    return fedavg(causal(), shards, loss=lambda module, tokens: loss(module.table(tokens), tokens))


@both_paths
@pytest.mark.parametrize("model", [causal(), causal(padded_loss), causal(as_tuple=True)])
def test_a_named_loss_pairs_tokens_as_the_language_model_does(model, cohort):
    def smoothed(logits, labels):
        return next_token_loss(logits, labels, label_smoothing=0.1)

    loss = {"type": "cross_entropy", "label_smoothing": 0.1}
    result = run(model, TEXTS, TEXTS[0], batch_size=4, loss=loss, cohort=cohort)
    expected = trained_on(smoothed)
    assert_weights(result, expected)
    logits, labels = expected["table.weight"][TOKENS[:8]], TOKENS[:8]
    assert result.metrics["test_loss"] == pytest.approx(smoothed(logits, labels).item(), rel=1e-11)
    assert result.metrics["test_accuracy"] == (logits[:, :-1].argmax(2) == labels[:, 1:]).sum().item() / 32


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (causal(written_out_loss), "cross_entropy"),
        (causal(), {"type": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels)}),
        (causal(padded_loss), {"type": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten())}),
    ],
)
def test_a_loss_that_could_teach_a_language_model_to_copy_is_refused(model, loss):
    with pytest.raises(refused, match=r"trainer\.loss"):
        run(model, TEXTS, loss=loss)


def test_a_users_loss_may_shift_the_labels_itself():
    def doubled(logits, labels):
        return 2 * next_token_loss(logits, labels)

    assert_weights(run(causal(), TEXTS, batch_size=4, loss={"type": doubled}), trained_on(doubled))


def test_edition_1_gives_a_named_loss_the_labels_as_they_are():
    result = run(causal(), TEXTS, batch_size=4, loss="cross_entropy", edition=1)
    assert_weights(result, trained_on(lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels)))


@both_paths
def test_a_weight_without_a_gradient_is_named_once(cohort):
    result = run(two_outputs(), SHARDS, rounds=3, batch_size=4, output=0, cohort=cohort)
    [warning] = logged(result, "warning")
    assert "no gradient reaches head.weight, head.bias" in warning


@both_paths
def test_a_frozen_weight_needs_no_gradient(cohort):
    def model():
        module = two_outputs()()
        module.head.requires_grad_(False)
        return module

    assert not logged(run(model, SHARDS, batch_size=4, output=0, cohort=cohort), "warning")


class Decayed(nn.Module):
    """A term far too small for a loose check to notice, which reads a weight through something kept aside."""

    def __init__(self, keep, read):
        super().__init__()
        self.layer = nn.Linear(5, 3).double()
        self.kept = keep(self.layer.weight)
        self.read = read

    def forward(self, x, y):
        weight = self.layer.weight
        return F.cross_entropy(self.layer(x), y) + 1e-6 * (weight * self.read(self.kept)).sum()


VIEWS = {
    "detached": (lambda weight: weight.detach(), lambda view: view),
    "data": (lambda weight: weight.data, lambda view: view),
    "one row": (lambda weight: weight.detach()[1], lambda view: view),
    "in a list": (lambda weight: [{"view": weight.detach().T}], lambda kept: kept[0]["view"].T),
    "array": (lambda weight: weight.detach().numpy(), torch.from_numpy),
    "closure": (lambda weight: (lambda view: lambda: view)(weight.detach()), lambda read: read()),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_kept_view_follows_its_weight(name):
    model = seeded(lambda: Decayed(*VIEWS[name]))
    result = run(model, SHARDS, rounds=3, batch_size=4, cohort=2)
    assert_weights(result, fedavg(model, SHARDS, rounds=3, loss=lambda module, x, y: module(x, y)), 1e-13)


def test_a_kept_copy_of_a_weight_is_stacked():
    model = seeded(lambda: Decayed(lambda weight: weight.detach().clone(), lambda copy: copy))
    result = run(model, SHARDS, rounds=3, batch_size=4, cohort=2)
    assert_weights(result, fedavg(model, SHARDS, rounds=3, loss=lambda module, x, y: module(x, y)), 1e-13)
    assert was_stacked(result)
