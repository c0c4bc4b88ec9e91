"""Runs the code on the pages about embedding and plugins."""

import json
import re
import runpy
from pathlib import Path

import pytest

import fedctl
from support import digits_job, events, job, write_job

DOCS = Path(__file__).parents[2] / "docs"


def code_of(page, blocks=slice(None)):
    return "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[blocks])


def run_page(page):
    Path("page.py").write_text(code_of(page))
    return runpy.run_path("page.py")


def test_the_hook_reference_is_current():
    generator = runpy.run_path(str(DOCS / "generate_hooks.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run make docs"


def test_the_hook_references_plugin_keeps_a_client_out():
    Path("rules.py").write_text(code_of("hooks.md"))
    listed = json.loads(re.search(r'`"plugins": (.*?rules:.*?)`', (DOCS / "hooks.md").read_text())[1])
    result = fedctl.run(job(plugins=listed))
    assert {event["client"] for event in events(result.path, "task_sent")} == {"site-1"}
    assert events(result.path, "log")[0]["message"] == "1 of 1 clients answered"


def test_the_embedding_guide_runs():
    assert len(run_page("embedding.md")["result"].history) == 3


def test_the_testing_guides_tests_pass():
    tests = [test for name, test in run_page("testing-plugins.md").items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()


def test_the_tutorials_model_can_be_named():
    Path("mine.py").write_text(code_of("plugin-tutorial.md", slice(2, None)))
    spec = digits_job(plugins=["mine:"], model={"type": "softmax_regression", "inputs": 64})
    assert fedctl.run(spec, set={"trainer.cohort": 1}).model.params["1.weight"].shape == (10, 64)


@pytest.mark.parametrize("name", ["Relay", "DecayingRate"])
def test_the_migrated_workflows_learn(name):
    Path("moved.py").write_text(code_of("migrating.md"))
    result = fedctl.run(write_job(digits_job(workflow=f"moved:{name}", data="digits")), set={"trainer.cohort": 1})
    assert result.metrics["test_loss"] < result.history[0]["metrics"]["test_loss"]
