"""Several steps at once through a layer that reads the examples: the result is that of the ordinary loop."""

import pytest
import torch
from supervised_kit import Federation, assert_same, labelled, pair
from torch import nn
from torch.utils.data import ConcatDataset

from fedctl_plugins.supervised.stacking import lookahead

SIZES = (75, 40, 75, 13, 3)


class Skip(nn.Module):
    """The examples also go round the layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(256, 256), nn.Linear(256, 4)

    def forward(self, x):
        x = x.flatten(1)
        return self.last(self.first(x).relu() + x)


def perceptron(*middle, bias=True, dtype=None):
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 200, bias=bias), *middle, nn.Linear(200, 4)).to(dtype)


def used_twice():
    layer = nn.Linear(256, 256)
    return nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer, nn.Linear(256, 4))


@pytest.fixture
def windows(monkeypatch):
    """The rows of each window that has run."""
    seen, product = [], lookahead.matrix_product
    monkeypatch.setattr(lookahead, "matrix_product", lambda x, weight: seen.append(len(x)) or product(x, weight))
    return seen


@pytest.mark.parametrize(
    ("build", "options", "applies"),
    [
        (lambda: perceptron(nn.Tanh()), {}, True),
        (lambda: perceptron(bias=False), {"epochs": 2}, True),
        (lambda: perceptron(nn.ReLU(inplace=True), nn.Dropout(0.3)), {}, True),
        (lambda: perceptron(nn.LayerNorm(200), nn.Tanh()), {"cohort": 2, "batch_size": 10}, True),
        (lambda: perceptron(nn.Tanh()), {"steps": 5, "batch_size": 3, "sizes": (30, 9)}, True),
        (
            lambda: perceptron(nn.Tanh()),
            {"steps": 25, "batch_size": 3, "sizes": (30, 9), "local_keys": ("1.weight",)},
            True,
        ),
        (lambda: perceptron(nn.Tanh()), {"proximal_mu": 0.1}, False),
        (lambda: perceptron(nn.Tanh()), {"clip_grad_norm": 1}, False),
        (Skip, {}, False),
        (used_twice, {}, False),
    ],
)
def test_it_matches_the_ordinary_loop(build, options, applies, windows):
    torch.manual_seed(0)
    stacked, ordinary = pair(build(), labelled(16, 16, count=sum(SIZES)), **{"sizes": SIZES, **options})
    assert_same(stacked.train(), ordinary.train(), 1e-4)
    assert not stacked.fallbacks
    assert any(12 < rows <= lookahead.WINDOW_ROWS for rows in windows) == applies


def test_any_dataset_in_double_precision(windows):
    dataset = ConcatDataset([labelled(256, count=sum(SIZES), dtype=torch.float64)])
    stacked, ordinary = pair(perceptron(nn.Tanh(), dtype=torch.float64), dataset, sizes=SIZES)
    for result, reference in zip(stacked.train(), ordinary.train(), strict=True):
        torch.testing.assert_close(result.params.read(), reference.params.read(), atol=1e-12, rtol=0)
    assert windows


@pytest.mark.parametrize("size", [24, 160])
def test_equal_shards_go_from_the_tasks_to_the_results_and_leave_the_tasks_alone(size):
    stacked, ordinary = pair(perceptron(nn.Tanh()), labelled(256, count=3 * size), sizes=[size] * 3)
    assert_same(stacked.train(), ordinary.train(), 1e-4)
    assert stacked.params == ordinary.params
    assert not stacked.fallbacks


def test_earlier_cohorts_leave_no_trace():
    module, dataset = perceptron(nn.Tanh()), labelled(256, count=sum(SIZES))
    fresh, used = (Federation(module, dataset, sizes=SIZES) for _ in range(2))
    used.train(members=[1, 3])
    used.turns = 0
    assert [result.params for result in used.train()] == [result.params for result in fresh.train()]
