"""A language model learns the next token, however its examples hold their labels."""

import pytest
import torch
import torch.nn.functional as F
from plain_pytorch import assert_weights, fedavg, integers, run, seeded, split, was_stacked
from torch import nn
from torch.utils.data import StackDataset

import fedctl

TOKENS = integers(7, 16, 6)
INPUTS, NEXT = TOKENS[:, :-1], TOKENS[:, 1:]


def unshifted(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def shifted(logits, labels):
    return unshifted(logits[:, :-1], labels[:, 1:])


def written_out(logits, labels):
    return -logits[:, :-1].log_softmax(2).gather(2, labels[:, 1:, None]).mean()


class Causal(nn.Module):
    """As Hugging Face's: it has a loss only when it is given labels, and shifts them."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 7)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        return {"logits": logits} if labels is None else {"loss": shifted(logits, labels), "logits": logits}


def as_dicts(inputs, labels):
    return StackDataset(input_ids=inputs, labels=labels)


def as_tuples(inputs, labels):
    return inputs, labels


def trained(container, inputs, labels, loss, **options):
    shards = [container(*shard) for shard in split((inputs, labels), 8, 8)]
    return run(seeded(Causal), shards, container(inputs, labels), batch_size=4, loss=loss, **options)


def assert_learnt_the_next_token(result):
    shards = split((INPUTS, NEXT), 8, 8)
    expected = fedavg(seeded(Causal), shards, loss=lambda module, x, y: unshifted(module.table(x), y))
    assert_weights(result, expected)
    logits = expected["table.weight"][INPUTS]
    assert result.metrics["test_loss"] == pytest.approx(unshifted(logits, NEXT).item(), rel=1e-11)
    return (logits.argmax(2) == NEXT).sum().item() / NEXT.numel()


@pytest.mark.parametrize("container", [as_dicts, as_tuples])
@pytest.mark.parametrize(
    ("inputs", "labels", "loss"),
    [
        (TOKENS, TOKENS, "cross_entropy"),
        (TOKENS, TOKENS, {"type": shifted}),
        (INPUTS, NEXT, "cross_entropy"),
        (INPUTS, NEXT, {"type": unshifted}),
    ],
)
@pytest.mark.parametrize("cohort", [1, 2])
def test_labels_are_shifted_once(container, inputs, labels, loss, cohort):
    result = trained(container, inputs, labels, loss, cohort=cohort)
    assert result.metrics["test_accuracy"] == assert_learnt_the_next_token(result)
    assert was_stacked(result) == (cohort == 2)


@pytest.mark.parametrize("container", [as_dicts, as_tuples])
@pytest.mark.parametrize("loss", [None, {"type": written_out}])
def test_an_accuracy_that_might_be_unshifted_is_left_out(container, loss):
    result = trained(container, TOKENS, TOKENS, loss)
    assert_learnt_the_next_token(result)
    assert "test_accuracy" not in result.metrics


def test_the_models_own_loss_may_not_shift_labels_again():
    with pytest.raises((fedctl.SpecError, fedctl.JobError), match="next tokens already"):
        trained(as_dicts, INPUTS, NEXT, None)


def test_a_prompt_that_is_not_scored_changes_nothing():
    labels = TOKENS.masked_fill(torch.arange(6) < 3, -100)
    assert trained(as_tuples, TOKENS, labels, None).model.params == trained(as_dicts, TOKENS, labels, None).model.params
