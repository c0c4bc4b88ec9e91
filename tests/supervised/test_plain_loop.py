"""Whole jobs against a plain PyTorch loop in float64, over models, losses, optimisers, batch sizes and cohorts."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import (
    assert_weights,
    average,
    batches,
    fresh,
    integers,
    normal,
    run,
    seeded,
    split,
    was_stacked,
)
from torch import nn

SIZES = (18, 12, 6)  # in batches of 4, two clients end on a short one, and each takes its own number of steps
TRAINING_ROWS = sum(SIZES)
ROWS = TRAINING_ROWS + 21
ROUNDS = 2
TOLERANCE = 1e-10


class Pooled(nn.Module):
    """The mean of a layer's outputs over a sequence."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output = self.layer(x)
        return (output[0] if isinstance(output, tuple) else output).mean(1)


def convolutional():
    features = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(8, 3))


def partly_frozen():
    return nn.Sequential(nn.Linear(5, 6).requires_grad_(False), nn.LayerNorm(6), nn.Linear(6, 3))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(Pooled(layer), nn.Linear(4, 3))


# Each has three outputs. The last item is its inputs.
MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)), normal(ROWS, 5)),
    "convolutional": (convolutional, normal(ROWS, 1, 6, 6)),
    "frozen": (partly_frozen, normal(ROWS, 5)),
    "embedding": (lambda: nn.Sequential(Pooled(nn.Embedding(9, 4)), nn.Linear(4, 3)), integers(9, ROWS, 3, seed=7)),
    "attention": (attention, normal(ROWS, 3, 4)),
    "lstm": (lambda: nn.Sequential(Pooled(nn.LSTM(4, 4, batch_first=True)), nn.Linear(4, 3)), normal(ROWS, 3, 4)),
}


class Loss(NamedTuple):
    """`answers` gives a flag for each answer that counts, which says whether it is right."""

    option: Any
    function: Callable
    targets: torch.Tensor
    answers: Callable | None = None


def classes_right(scores, labels):
    return (scores.argmax(1) == labels)[labels != -100]


def cubed(prediction, target):
    return (prediction - target).abs().pow(3).mean()


CLASSES = integers(3, ROWS)
PARTLY_LABELLED = CLASSES.masked_fill(torch.arange(ROWS) % 4 == 1, -100)
VALUES = normal(ROWS, 3, seed=3)
WEIGHTS = torch.tensor([0.3, 1.0, 2.1], dtype=torch.float64)
LOSSES = {
    "default": Loss(None, F.cross_entropy, CLASSES, classes_right),
    "weighted": Loss(
        {"type": "cross_entropy", "weight": WEIGHTS.tolist(), "label_smoothing": 0.1},
        partial(F.cross_entropy, weight=WEIGHTS, label_smoothing=0.1),
        PARTLY_LABELLED,
        classes_right,
    ),
    "binary": Loss(
        {"type": "bce_with_logits", "pos_weight": WEIGHTS.tolist()},
        partial(F.binary_cross_entropy_with_logits, pos_weight=WEIGHTS),
        (VALUES > 0).double(),
        lambda scores, flags: (scores > 0) == flags,
    ),
    "squared": Loss(None, F.mse_loss, VALUES),
    "huber": Loss({"type": "huber", "delta": 0.5}, partial(F.huber_loss, delta=0.5), VALUES),
    "own": Loss({"type": cubed}, cubed, VALUES),
}

# A larger `eps` than usual, or the rounding in a gradient that is zero in theory would be magnified.
UPDATES = {
    "sgd": (torch.optim.SGD, {"lr": 0.05}, {}),
    "momentum": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}, {"epochs": 2}),
    "nesterov": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.5, "nesterov": True}, {"clip_grad_norm": 0.5}),
    "fedprox": (torch.optim.SGD, {"lr": 0.05}, {"proximal_mu": 0.3, "steps": 7}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "eps": 1e-4}, {"proximal_mu": 0.3, "clip_grad_norm": 0.5}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-4}, {"schedule": {"type": "exponential", "gamma": 0.5}}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "eps": 1e-4}, {}),
}
BATCHINGS = [(4, 1), (4, "auto"), (2, 3), (32, 2), (6, "auto"), (5, 1), (3, 2)]  # batch size, and cohort


def plain_turn(module, shard, loss, update, batch_size, current_round):
    """Train the module. Returns each step's predictions and targets."""
    kind, settings, options = update
    gamma = options.get("schedule", {}).get("gamma", 1)
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad]
    start = [weight.detach().clone() for weight in weights]
    optimizer = kind(weights, **settings | {"lr": settings["lr"] * gamma**current_round})
    one_pass = batches(shard, batch_size)
    steps = options.get("steps", options.get("epochs", 1) * len(one_pass))
    seen = []
    for x, y in itertools.islice(itertools.cycle(one_pass), steps):
        optimizer.zero_grad()
        prediction = module(x)
        distance = sum((now - then).square().sum() for now, then in zip(weights, start, strict=True))
        (loss.function(prediction, y) + options.get("proximal_mu", 0) / 2 * distance).backward()
        if "clip_grad_norm" in options:
            nn.utils.clip_grad_norm_(weights, options["clip_grad_norm"])
        optimizer.step()
        seen.append((prediction.detach(), y))
    return [torch.cat(column) for column in zip(*seen, strict=True)]


def training_loss(loss, turns, shards):
    """Each client's loss over the rows it visited, weighted as if it had visited as many rows as it has."""
    total = weight = 0.0
    for (predictions, targets), shard in zip(turns, shards, strict=True):
        is_weighted = loss is LOSSES["weighted"]
        per_row = WEIGHTS[targets[targets != -100]].sum().item() / len(targets) if is_weighted else 1
        total += per_row * len(shard[0]) * loss.function(predictions, targets).item()
        weight += per_row * len(shard[0])
    return total / weight


def plain_job(model, shards, test, loss, update, batch_size):
    """The last state, and each round's metrics."""
    state = model().state_dict()
    history = []
    for current_round in range(ROUNDS):
        modules = [fresh(model, state) for _ in shards]
        turns = [
            plain_turn(module, shard, loss, update, batch_size, current_round)
            for module, shard in zip(modules, shards, strict=True)
        ]
        state = average([module.state_dict() for module in modules], shards)
        predictions = fresh(model, state).eval()(test[0])
        metrics = {"train_loss": training_loss(loss, turns, shards)}
        metrics["test_loss"] = loss.function(predictions, test[1]).item()
        if loss.answers:
            metrics["test_accuracy"] = loss.answers(predictions, test[1]).double().mean().item()
        history.append(metrics)
    return state, history


def cases():
    """Every model with every loss, while the updates and batchings turn over at different paces."""
    for (row, model), (column, loss) in itertools.product(enumerate(MODELS), enumerate(LOSSES)):
        update = list(UPDATES)[(row + column) % len(UPDATES)]
        yield model, loss, update, *BATCHINGS[(row + 2 * column) % len(BATCHINGS)]


@pytest.mark.parametrize(("model_name", "loss_name", "update_name", "batch_size", "cohort"), list(cases()))
def test_a_job_equals_the_plain_loop(model_name, loss_name, update_name, batch_size, cohort):
    build, inputs = MODELS[model_name]
    model = seeded(build)
    loss = LOSSES[loss_name]
    kind, settings, options = update = UPDATES[update_name]
    *shards, test = split((inputs, loss.targets), *SIZES, ROWS - TRAINING_ROWS)

    options = {"optimizer": {"type": kind.__name__.lower(), **settings}, "loss": loss.option, **options}
    result = run(model, shards, test, ROUNDS, batch_size=batch_size, cohort=cohort, **options)

    state, history = plain_job(model, shards, test, loss, update, batch_size)
    assert_weights(result, state, TOLERANCE)
    assert [line["metrics"] for line in result.history] == [pytest.approx(each, rel=TOLERANCE) for each in history]
    if cohort != 1 and model_name != "lstm":
        assert was_stacked(result)
