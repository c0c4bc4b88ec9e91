import dataclasses
import json
import os
import textwrap

import pytest
import structlog
import torch

import fedctl
from fedctl import FLModel, SpecError, hookimpl
from fedctl.catalogue import Catalogue
from support import cli, events, job


def test_hooks_replace_and_wrap_the_engine():
    class Platform:
        def __init__(self):
            self.stored, self.calls = [], 0

        @hookimpl
        def load_model(self):
            return FLModel(params={"w": torch.tensor([100.0])})

        @hookimpl
        def sample_clients(self):
            return ["site-2"]

        @hookimpl(wrapper=True)
        def send_model_and_wait(self, targets):
            assert targets == ["site-2"]
            self.calls += 1
            return (yield)

        @hookimpl
        def before_send(self, model):
            model.params["w"].add_(10)

        @hookimpl
        def after_receive(self, result):
            result.params["w"].add_(0.5)

        @hookimpl
        def save_model(self, model):
            self.stored.append(model.params["w"].item())
            return True

    platform = Platform()
    result = fedctl.run(job(workflow={"type": "fedavg", "num_rounds": 2}), plugins=[platform])
    assert (platform.stored, platform.calls) == ([111.5, 123], 2)
    assert result.model.params["w"].item() == 123
    assert not (result.path / "model.safetensors").exists()


def test_equal_plugins_are_each_called():
    @dataclasses.dataclass
    class Audit:
        saves: int = 0

        @hookimpl
        def save_model(self):
            self.saves += 1

    hosts, tenants = Audit(), Audit()
    fedctl.run(job(plugins=[tenants]), plugins=[hosts, hosts])
    assert (hosts.saves, tenants.saves) == (5, 5)


def test_a_failing_listener_does_not_fail_the_job():
    class Broken:
        @hookimpl
        def on_event(self, event):
            raise OSError("tracker down")

    result = fedctl.run(job(plugins=[Broken]))
    assert "tracker down" in events(result.path, "log")[0]["message"]


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("save_modle", lambda self: None, "did you mean 'save_model'"),
        ("save_model", lambda self, model, name=None: None, "never be passed 'name'"),
        ("save_model", lambda self, *, name=None: None, "never be passed 'name'"),
        ("save_model", lambda self: (yield), "wrapper=True"),
        ("save_model", lambda self, modle: None, "modle"),
    ],
)
def test_a_hook_that_could_not_work_is_refused(name, hook, message):
    with pytest.raises(SpecError, match=rf"plugins\[0\](.|\n)*{message}"):
        fedctl.run(job(plugins=[type("Faulty", (), {name: hookimpl(hook)})]))


def test_logs_reach_the_hosts_structlog_and_are_otherwise_silent(capsys):
    fedctl.run(job())
    assert capsys.readouterr() == ("", "")
    try:
        with structlog.testing.capture_logs() as logs:
            fedctl.run(job(name="mine"))
    finally:
        structlog.reset_defaults()
    assert {log["job"] for log in logs} == {"mine"}
    assert [log["round"] for log in logs if log["event"] == "round_ended"] == [0, 1, 2, 3, 4]


def install(folder, distribution, entry, source):
    module = distribution.replace("-", "_")
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fedctl]\n{entry.format(module)}\n")
    (folder / f"{module}.py").write_text("import fedctl\n" + textwrap.dedent(source))


def test_installed_plugins(tmp_path, monkeypatch):
    flow = "class Flow(fedctl.ModelController):\n    def run(self): self.save_model(self.load_model())\n"
    install(tmp_path / "site", "acme-good", "solo = {}:Flow", flow)
    install(tmp_path / "site", "acme-one", "twin = {}:Flow", flow)
    install(tmp_path / "site", "acme-two", "twin = {}:Flow", flow)
    install(tmp_path / "site", "acme-broken", "broken = {}", "raise RuntimeError('no licence key')")
    install(tmp_path / "site", "acme-picky", "picky = {}", "@fedctl.hookimpl\ndef sample_clients(): return ['site-1']")
    odd = "import dataclasses\nPart = dataclasses.make_dataclass('Part', [('x', 'Undefined')])\n"
    install(tmp_path / "site", "acme-odd", "odd = {}:Flow", f"{odd}{flow}    def __init__(self, part: Part): pass")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert len(fedctl.run(job(workflow="solo")).history) == 1
    with pytest.raises(SpecError, match=r"offered by acme-(one|two) .* and acme-(one|two)"):
        fedctl.run(job(workflow="twin"))
    with pytest.raises(SpecError, match="acme-broken failed to load: RuntimeError: no licence key"):
        fedctl.run(job(workflow="broken"))
    for plugins, clients in (([], {"site-1", "site-2"}), (["picky"], {"site-1"})):
        assert {event["client"] for event in events(fedctl.run(job(plugins=plugins)).path, "task_sent")} == clients
    assert '"const": "odd"' in json.dumps(Catalogue().schema())
    listing = cli("list", env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}).stdout
    assert "solo (from acme-good)" in listing
    assert "acme-broken failed to load" in listing
