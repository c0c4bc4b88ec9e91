"""A column of whole numbers can be classes or values. A regression must never get the class numbers."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fedctl
from support import job


def squared_error(outputs, targets):
    return (outputs.squeeze(1) - targets.reshape(-1)).square().mean()


def scores_job(scores, loss="mse", outputs=1, **data):
    rows = [f"{position},{score}" for position, score in enumerate(scores)] * 8
    Path("scores.csv").write_text("\n".join(["dose,score", *rows]))
    return job(
        workflow={"type": "fedavg", "num_rounds": 8},
        model=lambda: nn.Linear(1, outputs),
        data={"type": "table", "path": "scores.csv", "label": "score", **data},
        trainer={"type": "supervised", "loss": loss, "batch_size": 2, "optimizer": {"type": "sgd", "lr": 0.1}},
    )


@pytest.mark.parametrize("scores", [[40, 50, 60], [1, 2, 3, 4, 5], [-1, 1]], ids=str)
@pytest.mark.parametrize("loss", ["mse", "torch.nn:L1Loss", squared_error], ids=["mse", "l1", "own"])
def test_a_regression_on_class_numbers_is_refused(scores, loss):
    with pytest.raises(fedctl.SpecError, match=r'data\.classes.*set "classes" to "none"'):
        fedctl.run(scores_job(scores, loss))


def test_without_classes_the_model_predicts_the_score():
    params = fedctl.run(scores_job([40, 50, 60], classes="none")).model.params
    torch.testing.assert_close(params["bias"], torch.tensor([50.0]), atol=0.01, rtol=0)


def test_scores_that_are_their_own_class_numbers_need_no_choice():
    params = fedctl.run(scores_job([0, 1, 2])).model.params
    torch.testing.assert_close(params["bias"], torch.tensor([1.0]), atol=0.01, rtol=0)


def test_the_same_column_can_be_classified():
    assert len(fedctl.run(scores_job([40, 50, 60], "cross_entropy", outputs=3)).history) == 8
