import json
import re
import runpy
from pathlib import Path

import fedctl
from support import digits_job, write_job

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_component_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_components.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run make docs"


def test_the_documented_workflow_and_trainer_learn():
    Path("relay.py").write_text("\n".join(blocks("docs/workflows.md", "python")))
    result = fedctl.run(write_job(digits_job(workflow="relay:Relay", trainer="relay:Trainer", data="digits")))
    assert result.metrics["test_loss"] < result.history[0]["metrics"]["test_loss"]


def test_the_documented_job_is_valid():
    Path("fashion-mnist").mkdir()
    assert fedctl.make_plan(json.loads(blocks("docs/jobs.md", "json")[0])).spec.clients.count == 100


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readmes_job_learns():
    result = fedctl.run(json.loads(blocks("README.md", "json")[0]), set={"executor.workers": 0})
    assert result.metrics["test_accuracy"] > 0.85
