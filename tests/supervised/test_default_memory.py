"""The defaults need about the memory of a plain loop. These tests count, on sizes scaled down."""

import pytest
import torch
import torch.nn.functional as F
from supervised_kit import Federation, labelled
from torch import nn
from torch.utils.data import Dataset

from fedctl import FLModel
from fedctl_plugins.supervised.stacking import cost
from fedctl_plugins.supervised.stacking.recording import Recorder

MIB = 1 << 20


class Volumes(Dataset):
    """Examples that are made when they are asked for. `loads` holds the size of each request."""

    def __init__(self, nbytes):
        self.values = nbytes // 4
        self.loads = []

    def __len__(self):
        return 100

    def __getitems__(self, rows):
        self.loads.append(len(rows))
        return [(torch.full((1, self.values), row / 100), row % 2) for row in rows]


def pooling_net():
    return nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize(("mebibytes", "batch_size"), [(17, 1), (9, 2)])
def test_batches_too_large_to_stack_are_judged_from_one_example(mebibytes, batch_size):
    data = Volumes(mebibytes * MIB)
    federation = Federation(pooling_net, data, (70, 30), batch_size=batch_size)
    assert federation.resolved == {"cohort": 1}
    assert data.loads == [1]


@pytest.mark.parametrize("cohort", ["auto", 8])
def test_large_examples_are_loaded_about_a_batch_at_a_time(cohort):
    data = Volumes(3 * MIB)
    federation = Federation(pooling_net, data, (70, 30), batch_size=1, steps=3, cohort=cohort)
    assert federation.resolved["cohort"] > 1
    assert data.loads == [1, 2]
    data.loads.clear()
    federation.train()
    assert data.loads == [1] * 6


@pytest.mark.parametrize("batch_size", [1, 2])
def test_large_examples_are_evaluated_in_the_jobs_batches(batch_size):
    data = Volumes(5 * MIB)
    Federation(pooling_net, data, (8,), batch_size=batch_size, cohort=1).evaluate()
    assert max(data.loads) == batch_size


def test_a_recording_is_given_up_as_soon_as_it_is_too_large(monkeypatch):
    recorded = []
    note = Recorder._note

    def counting(self, op, args, kwargs):
        recorded.append(op)
        return note(self, op, args, kwargs)

    monkeypatch.setattr(Recorder, "_note", counting)
    monkeypatch.setattr(cost, "_LARGEST_CPU_STEP", MIB)
    # Each layer makes half a mebibyte, so the third is one too many.
    net = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(20)), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    federation = Federation(net, labelled(4, 32, 32), (64,), batch_size=32)
    assert "would not be faster" in federation.fallbacks[0]
    assert recorded == [torch.ops.aten.convolution.default] * 3


def attending(attend):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)

        def forward(self, x):
            return attend(self.layer, x).mean(1)

    return Attending()


def evaluated_batch_sizes(module, data):
    federation = Federation(module, data, (len(data),), cohort=1)
    sizes = []
    client = federation.client(0, federation.params)
    client.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    federation.trainer.evaluate(FLModel(params=federation.params), client)
    return sizes


@pytest.mark.parametrize(
    "attend",
    [
        lambda layer, x: layer(x),
        lambda layer, x: layer.self_attn(x, x, x)[0],
        lambda _, x: F.scaled_dot_product_attention(x, x, x),
        lambda _, x: (x @ x.mT).softmax(-1) @ x,
        lambda _, x: (x.unsqueeze(1) * x.unsqueeze(2)).sum(2),
    ],
    ids=["encoder", "multi-head", "fused", "written out", "broadcast"],
)
def test_attention_is_evaluated_in_the_jobs_batches(attend):
    assert evaluated_batch_sizes(attending(attend), labelled(512, 4, count=12)) == [4, 4, 4]


def test_a_small_model_is_evaluated_in_larger_batches():
    assert evaluated_batch_sizes(nn.Linear(6, 4), labelled(6, count=200)) == [4, 128, 72]
