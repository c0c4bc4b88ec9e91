import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedctl
from fedctl_plugins.report import charts
from fedctl_plugins.report.page import write_report
from fedctl_plugins.report.runs import OUTCOMES, Run
from support import AddOne, cli, digits_job, events, job, trainer, workflow

MARKUP = "<img src=x onerror=document.title=1></script><b>&amp;$body"


def page_of(*runs):
    write_report(map(Path, runs), Path("page.html"))
    return Path("page.html").read_text().split("<noscript>")[0]


def figures(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def tally(run):
    return {name: count for i, name in enumerate(OUTCOMES) if (count := int((run.ended["outcome"] == i).sum()))}


class At:
    """Calls a function once, from inside the job, when it receives a result in some round."""

    def __init__(self, round_, action):
        self.round, self.action = round_, action

    @fedctl.hookimpl
    def after_receive(self, controller):
        if controller.current_round == self.round:
            self.action()


def test_runs_are_overlaid_on_every_axis_with_their_differences():
    clients = {"count": 6, "reply_delay": 2}
    results = [fedctl.run(digits_job(seed=seed, clients=clients), output=f"{seed}/run") for seed in (3, 4)]
    page = page_of("3/run", "4/run")
    by_round, by_clock, by_wall, by_bytes = figures(page)[:4]
    for i, result in enumerate(results):
        accuracy = [line["metrics"]["test_accuracy"] for line in result.history]
        assert by_round["data"][i]["y"] == by_bytes["data"][i]["y"] == pytest.approx(accuracy)
        assert (by_round["data"][i]["x"], by_clock["data"][i]["x"]) == ([0, 1, 2], [2, 4, 6])
        assert by_wall["data"][i]["x"] == pytest.approx([line["elapsed"] for line in result.history])
        assert by_bytes["data"][i]["x"] == [rounds * 6 * 2 * 4 * (65 * 16 + 17 * 10) for rounds in (1, 2, 3)]
    assert [trace["name"] for trace in by_round["data"]] == ["3/run", "4/run"]
    differences = page.split("Options that differ")[1].split("</table>")[0]
    assert re.findall("<td>(.*?)</td>", differences) == ["seed", "3", "4"]
    assert sum(map(sum, figures(page)[-1]["data"][0]["z"])) == 1437


def test_the_timeline_and_staleness_follow_the_tasks():
    spec = job(workflow={"type": "fedasync", "num_rounds": 4}, clients={"count": 2, "reply_delay": [1, 3.5]})
    run = Run(fedctl.run(spec).path, "run")
    done = charts.timeline(run)[0]["data"][0]
    assert sorted(zip(done["y"], done["base"], done["x"], strict=True)) == [
        (0, 0, 1),
        (0, 1, 1),
        (0, 2, 1),
        (1, 0, 3.5),
    ]
    assert charts.staleness(run)["data"][0]["y"] == [3, 0, 0, 1]


def test_failures_are_counted_by_cause():
    def train(model, client):
        return 1 / 0 if client.name == "site-2" else AddOne().train(model, client)

    clients = {"count": 3, "on_error": "skip"}
    result = fedctl.run(job(workflow={"type": "fedavg", "num_rounds": 4}, clients=clients, trainer=trainer(train)))
    assert tally(Run(result.path, "")) == {"completed": 8, "failed": 4}
    row = "<td>task failed</td><td>4</td><td>0</td><td>site-2</td><td><details><summary>ZeroDivisionError"
    assert row in page_of(result.path)


def test_a_job_that_failed_before_its_first_round():
    with pytest.raises(fedctl.JobError):
        fedctl.run(job(workflow=workflow(lambda self: {}["oops"])), output="run")
    page = page_of("run")
    assert "<td>failed</td>" in page and "KeyError: &#x27;oops&#x27;" in page


def test_a_running_job_with_half_written_lines():
    spec = job(plugins=[{"type": At, "round_": 2, "action": lambda: shutil.copytree("run", "now", dirs_exist_ok=True)}])
    fedctl.run(spec, output="run")
    for name in ("history.jsonl", "events.jsonl"):
        with open(f"now/{name}", "a") as file:
            file.write('{"round": 2, "ti')
    assert "<td>unfinished</td><td>2</td>" in page_of("now")
    assert Run(Path("now"), "").damaged_lines == 0


def test_a_damaged_line_is_reported_and_the_rest_is_read():
    path = fedctl.run(job()).path
    whole = tally(Run(path, ""))
    (path / "events.jsonl").write_bytes(b"\0\0\xff\n" + (path / "events.jsonl").read_bytes())
    assert tally(Run(path, "")) == whole
    assert "Damaged lines left out: 1" in page_of(path)


@pytest.mark.parametrize("kind", ["fedavg", "fedasync"])
def test_work_that_a_resume_redid_counts_once(kind):
    clients = {"count": 4, "reply_delay": [1, 1.7, 2.9, 4.3], "dropout": 0.2}
    spec = job(workflow={"type": kind, "num_rounds": 12}, clients=clients, checkpoint={"every_seconds": 0})
    straight = Run(fedctl.run(spec).path, "")
    fedctl.run(spec, output="early", set={"workflow.num_rounds": 4})
    shutil.copytree("early/checkpoint", "kept")
    fedctl.resume("early", set={"workflow.num_rounds": 9})
    shutil.rmtree("early/checkpoint")
    shutil.copytree("kept", "early/checkpoint")  # as if the later checkpoints had never been written
    fedctl.resume("early", set={"workflow.num_rounds": 12})

    resumed = Run(Path("early"), "")
    assert len(events("early", "task_sent")) > len(resumed.sent)
    assert resumed.sent[["task", "client", "time"]].tolist() == straight.sent[["task", "client", "time"]].tolist()
    assert resumed.ended[["outcome", "time"]].tolist() == straight.ended[["outcome", "time"]].tolist()
    assert resumed.axes["bytes"].tolist() == straight.axes["bytes"].tolist()
    assert resumed.notes == straight.notes != []


def test_a_large_run_gives_a_small_page_that_keeps_its_spikes():
    path = fedctl.run(job()).path
    with (path / "events.jsonl").open("w") as log, (path / "history.jsonl").open("w") as history:
        for i in range(30_000):
            common = f'"round":{i},"time":{i},"elapsed":{i}'
            task = f'{common},"level":"debug","task":{i},"client":"site-{i % 200}","bytes":4,"staleness":{i}'
            log.write(f'{{"event":"task_sent",{task}}}\n{{"event":"result_received",{task}}}\n')
            history.write(f'{{{common},"metrics":{{"loss":{99 if i == 12_345 else 1},"gone":null,"note":"x"}}}}\n')
    page = page_of(path)
    assert len(page) < 300_000
    assert "30,000 of 30,000" in page and "out of 30,000 in all" in page
    assert max(figures(page)[0]["data"][0]["y"]) == 99


def test_the_command():
    fedctl.run(job(), output="run")
    assert cli("report", "run").stdout == "run/report.html\n"
    assert "Plotly.newPlot" in Path("run/report.html").read_text()
    refused = cli("report", "run", "nowhere")
    assert refused.returncode == 2 and "nowhere is not a run directory" in refused.stderr


def test_refusals(monkeypatch):
    path = fedctl.run(job()).path
    with pytest.raises(fedctl.SpecError, match="is not an HTML page"):
        write_report([path], path / "history.jsonl")
    (path / "job.json").write_text('{"format_version": 2}')
    with pytest.raises(fedctl.SpecError, match="has format 2"):
        page_of(path)
    (path / "job.json").write_text("[1")
    with pytest.raises(fedctl.SpecError, match="cannot read the run"):
        page_of(path)
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(fedctl.SpecError, match=r"\[report\]"):
        page_of(path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_every_chart_and_names_stay_text():
    def run(self):
        model = self.load_model()
        for _ in self.rounds(2):
            self.send_model_and_wait(data=model)
            self.warning(MARKUP)
            self.save_model(fedctl.FLModel(params=model.params, metrics={MARKUP: 1.0}))

    spec = digits_job(name=MARKUP, workflow=workflow(run), clients={"names": [MARKUP, "<b>x</b>", "2024-01"]})
    page = page_of(fedctl.run(spec, output="<img src=x>").path, fedctl.run(digits_job()).path)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=30000 --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={Path.cwd()}/profile", Path.cwd().as_uri() + "/page.html"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout
    dom = re.sub(r"<script\b.*?</script>", "", dom, flags=re.DOTALL)

    assert dom.count('class="cartesianlayer"') == len(figures(page)) == 4 * 3 + 2 * 4
    assert not re.search(r"<(img|b|a|link|iframe)\b", re.sub(r'="[^"]*"', "", dom))
    assert "<h1>&lt;img src=x onerror=document.title=1&gt;&lt;/script&gt;&lt;b&gt;&amp;amp;$body" in dom
    assert ">&lt;b&gt;x&lt;/b&gt;</text>" in dom and ">2024-01</text>" in dom
