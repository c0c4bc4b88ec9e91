"""Scores a model on a client's examples."""

from collections.abc import Callable

import torch
from torch import nn

from fedctl import FLModel, Shard

from .enlarging import scored_batches
from .kernels import faster_kernels
from .outputs import AmbiguousOutputError
from .pooling import Mean, pool, reporting
from .turn import Recipe


def score(module: nn.Module, data: Shard, recipe: Recipe, device: torch.device, warn: Callable[[str], None]) -> FLModel:
    """The loss, and for classification the accuracy, of one pass over the data."""
    objective = recipe.objective
    losses = []
    accuracies = []
    module.eval()
    # Not inference mode: a tensor that the model caches there could never be used in training.
    with torch.no_grad(), faster_kernels(module, device):
        for outcome, examples in scored_batches(module, data, recipe, device):
            losses.append(objective.mean(outcome, examples))
            try:
                accuracies.append(objective.accuracy(outcome))
            except AmbiguousOutputError as error:
                warn(f"there is no test_accuracy: {error}")
    metrics = {"test_loss": pool(losses)}
    known = [counts for counts in accuracies if counts]
    if known and len(known) == len(losses):  # that of some batches alone would be a wrong number
        right, answers = map(sum, zip(*known, strict=True))
        metrics["test_accuracy"] = Mean(right / answers if answers else torch.nan, answers)
    return reporting(metrics, len(data))
