"""Refuses a job that would regress on a table's class numbers, in place of the values in its label column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn

from fedctl import Component, Params, Plan, Problem, Setup
from fedctl_plugins.data.classes import Class

_REGRESSION_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss),
    *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.poisson_nll_loss),
)
_BINARY_LOSSES = (nn.BCEWithLogitsLoss, nn.BCELoss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy)


def check_setup(options: Mapping[str, Any], plan: Plan, setup: Setup) -> Iterator[Problem]:
    """``options`` are those of one `table` entry."""
    classes = options.get("classes") or setup.resolved.get("data.classes")
    if plan.workload.edition == 1 or not isinstance(classes, list):
        return
    were_listed = options.get("classes") is not None
    for trainer in (plan.workload.trainer, *plan.workload.own_trainers.values()):
        if sign := _sign_of_regression(classes, were_listed, trainer, setup.params):
            shown = ", ".join(map(repr, classes[:4])) + ", ..." * (len(classes) > 4)
            yield Problem(
                "data.classes",
                f"{sign}, but the labels ({shown}) would become class numbers from 0. To predict their values, set "
                '"classes" to "none"; to keep the class numbers, list the classes in order, as strings',
            )
            return


def _sign_of_regression(classes: Sequence[Class], were_listed: bool, trainer: Component, params: Params) -> str | None:
    """Why the job looks like a regression that these classes would spoil, or None."""
    loss = trainer.options.get("loss")
    target = loss.target if isinstance(loss, Component) else None
    are_words = all(isinstance(each, str) for each in classes)
    are_own_numbers = list(classes) == list(range(len(classes)))
    is_yes_or_no = len(classes) <= 2 and (are_words or are_own_numbers or _is_one_of(target, _BINARY_LOSSES))
    if is_yes_or_no or (were_listed and are_words) or (are_own_numbers and target is not None):
        return None
    if _is_one_of(target, _REGRESSION_LOSSES):
        return "the loss is one for regression"
    outputs = _outputs_of(params)
    # A loss of the job's own may take several outputs for one value, such as a mean and a variance.
    if not were_listed and outputs is not None and outputs < len(classes) and (outputs == 1 or target is not None):
        return f"the model's last layer has {outputs} output{'s' * (outputs > 1)} for {len(classes)} classes"
    return None


def _is_one_of(loss: Any, losses: tuple[Any, ...]) -> bool:
    return any(each in losses for each in getattr(loss, "__mro__", [loss]))


def _outputs_of(params: Params) -> int | None:
    """The width of the model's last layer, going by its last matrix of weights."""
    widths = [entry.shape[0] for entry in params.layout.entries if len(entry.shape) == 2]
    return widths[-1] if widths else None
