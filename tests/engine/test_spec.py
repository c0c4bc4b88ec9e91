"""Job files, good and bad."""

import dataclasses
import functools
import json
import pickle
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedctl
from fedctl import JobSpec, SpecError
from support import DIGITS_JOB, cli, digits_job, job, trainer, write_job


def problems(spec, **options):
    with pytest.raises(SpecError) as caught:
        fedctl.run(spec, **options)
    return dict(caught.value.errors)


def typed_model(dtype: torch.dtype):
    return torch.nn.PReLU(dtype=dtype)


def test_every_error_is_reported_by_its_path():
    found = problems(
        digits_job(
            workflow={"type": "fedasync", "num_round": 3, "alpha": "0.5", "staleness": {"type": "hinge", "a": -1}},
            clients={"count": None, "reply_delay": [1, -2]},
            model={"type": "mlp", "sizes": [64, True]},
            data={"type": "idx", "path": "nowhere", "partition": "dirichlett"},
            evalaute={},
        )
    )
    assert set(found) == {
        *("workflow.num_round", "workflow.alpha", "workflow.staleness.a", "clients.count", "clients.reply_delay[1]"),
        *("model.sizes[1]", "data.path", "data.partition", "evalaute"),
    }
    assert "did you mean 'num_rounds'" in found["workflow.num_round"]
    assert "did you mean 'evaluate'" in found["evalaute"]
    assert "did you mean 'dirichlet'" in found["data.partition"]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("sections", "path", "message"),
    [
        ({"workflow": {"type": "cyclic", "num_clients": 3}}, "workflow.num_clients", "needs 3 clients"),
        ({"clients": {"count": 1}, "workflow": "cyclic"}, "workflow.num_clients", "needs 2 clients"),
        ({"clients": {"count": 2, "reply_delay": [1]}}, "clients.reply_delay", "has 1 entries"),
        ({"clients": {"names": ["a", "a"]}}, "clients.names", "'a' is repeated"),
        ({"clients": {"count": 2, "config": {"site-3": {}}}}, "clients.config.site-3", "no such client"),
        ({"clients": {"count": 10**9}}, "clients.count", "10000000"),
        ({"workflow": {"num_rounds": 1}}, "workflow.type", "is a name"),
        ({"model": {"type": typed_model, "dtype": "float32"}}, "model.dtype", "JSON cannot hold"),
        ({"clients": 3}, "clients", '{"count": 3}'),
        ({"workflow": "FEDAVG"}, "workflow", "did you mean 'fedavg'"),
        ({"model": "nets.py:Net"}, "model", "not a module's name"),
        ({"workflow": "nowhere:Flow"}, "workflow", "no module 'nowhere'"),
        ({"workflow": "collections:OrderedDict"}, "workflow", "not a fedctl.ModelController"),
        ({"model": torch.nn.ReLU()}, "model", "class or function"),
        ({"model": None, "trainer": "supervised"}, "model", "needs one"),
        ({"stop": {"metric": "x"}}, "stop", "exactly one"),
        ({"format_version": 99}, "format_version", "upgrade"),
    ],
)
def test_refusals(sections, path, message):
    assert message in problems(job(**sections))[path]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"workflow": "fedavg",\n"clients": {"count": 1, "count": 2}}', "clients.count: this key is repeated"),
        (b'{"workflow": "fedavg",\n// note\n}', "line 2 column 1: JSON does not allow comments"),
        (b'{"workflow": "fedavg",\n}', "comma"),
        (b'{"name": "C:\\data"}', "backslash"),
        ('{\n"name": "caf\xe9"}'.encode("cp1252"), "line 2: not UTF-8"),
        (b"", "empty"),
        (b"[]", "a JSON object"),
        (b"[" * 100_000, "32 levels"),
    ],
    ids=range(8),
)
def test_unreadable_files(content, message):
    Path("job.json").write_bytes(content)
    with pytest.raises(SpecError, match=message):
        fedctl.run("job.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    spec = digits_job(name="données")
    Path("job.json").write_text(json.dumps(spec, indent=2, ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert fedctl.run("job.json").model.params == fedctl.run(spec).model.params


def test_settings():
    spec = digits_job()
    settings = {"workflow.alpha": 0.5, "workflow.type": "fedasync", "data.partition.alpha": 2, "model.sizes[1]": 8}
    settings |= {"evaluate.every": 0, "workflow.num_rounds": 2, "trainer.optimizer.type": "adam"}
    written = json.loads((fedctl.run(spec, set=settings).path / "job.json").read_text())
    assert written["workflow"]["alpha"] == 0.5
    assert written["workflow"]["staleness"] == {"type": "polynomial", "a": 0.5}
    assert written["data"]["partition"] == {"type": "dirichlet", "alpha": 2}
    assert written["model"]["sizes"] == [64, 8, 10]
    assert written["trainer"]["optimizer"]["lr"] == 0.001  # a new type drops the old options
    assert spec == digits_job()


def test_a_job_built_in_python_runs_from_json_in_a_new_process():
    adamw = {"type": "supervised", "optimizer": {"type": torch.optim.AdamW, "betas": (0.8, 0.9)}}
    spec = JobSpec(**{**DIGITS_JOB, "trainer": adamw})
    expected = fedctl.run(spec, set={"executor.workers": 0})
    Path("job.json").write_text(spec.model_dump_json())
    assert cli("run", "job.json", "--output", "again").returncode == 0
    assert expected.model.params == safetensors.torch.load_file("again/model.safetensors")
    spec.save("saved.json")
    assert JobSpec.load("saved.json").trainer["optimizer"]["betas"] == [0.8, 0.9]
    with pytest.raises(SpecError, match=r"model\.type: JSON cannot hold"):
        JobSpec(**{**DIGITS_JOB, "model": {"type": lambda: None}}).save("lambda.json")


def test_starting_from_stored_weights():
    first = fedctl.run(job())
    spec = job(model={"type": job()["model"], "weights": str(first.path / "model.safetensors")})
    assert fedctl.run(spec).model.params["w"].item() == 10
    safetensors.torch.save_file({"v": torch.zeros(1)}, "other.safetensors")
    assert "unexpected key 'v'" in problems(spec, set={"model.weights": "other.safetensors"})["model.weights"]


def test_a_pickle_is_never_opened():
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    Path("model.pt").write_bytes(pickle.dumps(Trap()))
    assert "not a safetensors file" in problems(job(), set={"model.weights": "model.pt"})["model.weights"]
    assert not Path("sprung").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_modules_beside_the_job_are_its_own_and_always_fresh(workers):
    path_before = list(sys.path)
    for folder, step in (("my jobs/é", 1), ("other", 2), ("other", 3)):
        spec = job(workers, model={"type": "nets:Net", "start": "start.txt"}, trainer="parts.local:Trainer")
        path = write_job(spec, f"{folder}/job.json")
        (path.parent / "parts").mkdir(exist_ok=True)
        for name, text in {
            "start.txt": "100",
            "helpers.py": f"STEP = {step}",
            "nets.py": "import torch, pathlib\n"
            "class Net(torch.nn.Module):\n"
            "    def __init__(self, start: pathlib.Path):\n"
            "        super().__init__()\n"
            "        self.w = torch.nn.Parameter(torch.tensor(float(start.read_text())))\n",
            "parts/step.py": "from helpers import STEP",
            "parts/local.py": "from . import step\n"
            "class Trainer:\n"
            "    def train(self, model, client):\n"
            "        model.params['w'] += step.STEP\n"
            "        return model\n",
        }.items():
            (path.parent / name).write_text(text)
        assert fedctl.run(path).model.params["w"].item() == 100 + 5 * step
    assert sys.path == path_before
    assert not [name for name in sys.modules if name.endswith(("nets", "parts.local")) and "torch" not in name]


def test_sites_with_a_table_each_agree_on_its_classes():
    Path("a.csv").write_text("x,label\n1,cat\n2,dog\n")
    Path("b.csv").write_text("x,label\n3,dog\n4,emu\n")
    config = {f"site-{i}": {"data": {"path": f"{name}.csv"}} for i, name in enumerate("ab", 1)}
    labels = {}

    def train(model, client):
        labels[client.name] = client.data.tensors[1].tolist()
        return model

    spec = job(data={"type": "table", "label": "label"}, clients={"count": 2, "config": config}, trainer=trainer(train))
    written = json.loads((fedctl.run(spec).path / "job.json").read_text())
    assert labels == {"site-1": [0, 1], "site-2": [1, 2]}
    assert written["data"]["classes"] == ["cat", "dog", "emu"]


def test_a_jobspec_raises_what_a_file_would():
    with pytest.raises(SpecError) as caught:
        JobSpec(workflow="fedavg", clients={"count": 0}, sead=1)
    assert dict(caught.value.errors).keys() == {"clients.count", "sead"}


def test_a_jobspec_keeps_later_changes_and_python_objects():
    @dataclasses.dataclass
    class Counter:
        saves: int = 0

        @fedctl.hookimpl
        def save_model(self):
            self.saves += 1

    spec = JobSpec(**job())
    spec.evaluate.every = 7
    spec.plugins.append(counter := Counter())
    assert json.loads((fedctl.run(spec).path / "job.json").read_text())["evaluate"]["every"] == 7
    assert counter.saves == 5


def test_a_job_past_a_limit_is_refused_by_name():
    repeated = functools.reduce(lambda part, _: [part] * 10, range(20), [])  # 10^20 lists, as YAML's anchors can make
    assert "10,000,000 values" in problems(job(name=repeated))[""]
    assert "32 levels" in problems(job(), set={"a." * 20 + "b": repeated})[""]
    assert "only 100" in problems(job(**{f"key{i}": 1 for i in range(10_000)}))[""]
    assert "limit is 100" in problems(job(plugins=["x"] * 10**5))["plugins"]
    assert "64 bytes" in problems(job(clients={"names": ["é" * 33]}))["clients.names"]
    with open("large.json", "wb") as file:
        file.truncate(65 << 20)
    assert "64 MB" in problems("large.json")[""]


def test_a_key_repeated_in_a_setting_is_refused():
    settings = fedctl.parse_settings(['clients={"count": 1, "count": 2}'])
    assert problems(job(), set=settings) == {"clients.count": "this key is repeated"}


OPTIONS = """
import dataclasses, typing
if typing.TYPE_CHECKING:
    from collections.abc import Iterable
    from decimal import Decimal
    from pathlib import Path

@dataclasses.dataclass
class Trainer:
    steps: Iterable[int]
    file: Path
    unused: Decimal | None = None
    more: list[int] = dataclasses.field(default_factory=lambda: [100])

    def train(self, model, client):
        model.params["w"] += sum(self.steps) + sum(self.more) + int(self.file.read_text())
        return model
"""


def test_options_as_people_annotate_them_reach_a_worker():
    path = write_job(
        job(1, model="support:Tensors", trainer={"type": "mine:Trainer", "steps": [1, 2], "file": "ten.txt"}),
        "a/job.json",
    )
    Path("a/mine.py").write_text(OPTIONS)
    Path("a/ten.txt").write_text("10")
    assert fedctl.run(path).model.params["w"].item() == 5 * 113
    assert problems(path, set={"trainer.steps": [1, "2"]}).keys() == {"trainer.steps"}


@pytest.mark.parametrize(("hosts", "jobs"), [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_without_workers_a_job_has_a_workers_folder_and_dtype(hosts, jobs, request, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # as in a notebook
    Path("beside_the_notebook.py").touch()
    path = write_job(job(model="nets:build", trainer="support:AddOne"), "a/job.json")
    Path("a/size.txt").write_text("3")
    chosen = "" if jobs is torch.float32 else f"torch.set_default_dtype({jobs})"
    Path("a/nets.py").write_text(
        f"import torch, beside_the_notebook\n{chosen}\nbuild = lambda: torch.nn.PReLU(int(open('size.txt').read()))"
    )
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(hosts)
    weight = fedctl.run(path).model.params["weight"]
    assert (weight.dtype, len(weight)) == (jobs, 3)
    assert torch.get_default_dtype() is hosts
    assert path.exists()


@pytest.mark.parametrize("cohort", [1.0, "1", 0])
def test_an_option_with_several_forms_names_each_of_them(cohort):
    [message] = problems(digits_job(trainer={"type": "supervised", "cohort": cohort})).values()
    assert ("greater than" if cohort == 0 else "integer") in message
    assert "'auto'" in message
    assert message.endswith(f"but is {json.dumps(cohort)}")
