import importlib
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedctl
from fedctl.testing import Reply, check_workflow, run_scripted
from fedctl_plugins.data.digits import digits

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
IN_PROCESS = {"executor.workers": 0, "trainer.cohort": 1}


@pytest.fixture
def example(monkeypatch):
    """Imports a module of the package. That it also works once installed is tested with the tutorial's plugin."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return lambda name: importlib.import_module(f"fedctl_examples.{name}")


def test_ifca_finds_the_two_groups_and_their_lines(example):
    result = fedctl.run(EXAMPLES / "ifca.json", set=IN_PROCESS, plugins=[example("ifca")])
    slopes = {}
    for name in ("cluster-0", "cluster-1"):
        weights = safetensors.torch.load_file(result.path / "models" / f"{name}.safetensors")
        slopes[" ".join(result.metrics[name])] = weights["1.weight"].item()
    assert slopes == pytest.approx({"site-1 site-3 site-5": 2, "site-2 site-4 site-6": -2}, abs=0.05)


def test_two_level_averages_within_groups_and_then_across_them(example):
    def halfway_to(target, examples):
        def turn(model, client):
            return fedctl.FLModel(params={"w": (model.params["w"] + target) / 2}, num_samples=examples)

        return turn

    run = run_scripted(
        {"type": example("two_level").TwoLevel, "num_rounds": 1, "group_rounds": 2},
        [halfway_to(0, 1), halfway_to(8, 1), halfway_to(16, 2), Reply(error="down")],
        config={"site-3": {"group": "b"}, "site-4": {"group": "c"}},
        on_error="skip",
    )
    assert [task.weights["w"] for task in run.sent if task.client == "site-1"] == [[0], [2]]
    assert run.weights == {"w": [7.5]}  # the first group reaches 3 and the second 12, with two examples each


def test_statistics_match_those_of_the_pooled_data(example):
    result = fedctl.run(EXAMPLES / "statistics.json", set={"executor.workers": 0}, plugins=[example("statistics")])
    pooled = digits()[0].tensors[0].flatten(1).double()
    assert result.metrics["count"] == len(pooled)
    for name, expected in (("mean", pooled.mean(0)), ("std", pooled.std(0, correction=0))):
        torch.testing.assert_close(torch.tensor(result.metrics[name], dtype=torch.float64), expected)
    assert not (result.path / "model.safetensors").exists()


def test_the_examples_pass_the_checks(example):
    # They draw no random numbers, so the slow comparison across workers is left to the built-ins.
    for workflow in (example("ifca").Ifca, example("two_level").TwoLevel):
        passed = check_workflow({"type": workflow, "num_rounds": 3}, skip=["workers"], clients={"count": 3})
        assert passed == ["dropouts", "resume", "leaks"]
    passed = check_workflow(
        "statistics", trainer="moments", model=None, skip=["workers"], plugins=[example("statistics")]
    )
    assert passed == ["dropouts"]
