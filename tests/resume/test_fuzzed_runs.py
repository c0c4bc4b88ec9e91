"""Spoils one file of a stored run at a time, and resumes it and reports on it under caps on time and memory.

FUZZ_CASES=5000 FUZZ_SEED=1 pytest tests/resume/test_fuzzed_runs.py makes a longer search.
"""

import contextlib
import json
import math
import os
import random
import resource
import shutil
import signal
import struct
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from resume_kit import Counts, checkpoints, contents, interrupted, outcome, toy_job

import fedctl
from fedctl.checkpoint_folder import checksum

CASES, SEED = int(os.environ.get("FUZZ_CASES", "25")), os.environ.get("FUZZ_SEED", "0")
DEEP = "[" * 100_000 + "]" * 100_000
ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    math.inf,
    math.nan,
    "",
    "\ud800",
    "DEEP",
    [],
    [[]],
    {},
]
ODD += [[2**40, 2**40], {"dict": []}, {"tuple": [1]}, {"tensor": 0}, {"tensor": 10**9}, {"params": [0, 0, 0, 0, 0]}]


class CountsInCohorts(Counts):
    cohort_size = 2

    def train_cohort(self, models, clients):
        return [client.reseed() or self.train(model, client) for model, client in zip(models, clients, strict=True)]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def edited(text, rng):
    document = json.loads(text)
    everywhere = list(places(document))
    parent, key = rng.choice(everywhere)
    if rng.random() < 0.15:
        del parent[key]
    elif rng.random() < 0.25:
        other, its_key = rng.choice(everywhere)
        parent[key] = json.loads(json.dumps(other[its_key]))
    else:
        parent[key] = rng.choice(ODD)
    return json.dumps(document).replace('"DEEP"', DEEP).encode()


def damage_bytes(run, rng):
    """As a disk or a copy does."""
    files = [path for path in sorted(contents(run)) if path.name not in ("job.json", "history.jsonl")]
    content = bytearray((path := rng.choice(files)).read_bytes())
    start = rng.choice([0, 8, rng.randrange(len(content)), rng.randrange(len(content))])
    patch = rng.choice([bytes(64), rng.randbytes(1), rng.randbytes(9), struct.pack("<Q", 2 ** rng.randrange(20, 64))])
    content[start : start + len(patch)] = patch
    path.write_bytes(content[:start] if rng.random() < 0.3 else content)
    if rng.random() < 0.1:
        path.unlink()


def edit_header(run, rng):
    content = (path := checkpoints(run)[-1]).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = edited(content[8:end], rng)
    path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])


def edit_with_checksum(run, rng):
    with safetensors.safe_open(path := checkpoints(run)[-1], "pt", backend="pread") as file:
        tensors, metadata = file.get_tensors(), file.metadata()
    if rng.random() < 0.9:
        tensors["json"] = torch.frombuffer(bytearray(edited(tensors["json"].numpy().tobytes(), rng)), dtype=torch.uint8)
    elif rng.random() < 0.7:
        tensor = tensors[name := rng.choice(sorted(tensors))]
        tensors[name] = rng.choice([tensor.double(), tensor[None], tensor[:1], -tensor, torch.empty(2**40, 0)])
    else:
        words = metadata["states"].split()
        words[rng.randrange(3)] = rng.choice(["../job.json", "0", "17", "9" * 18, "00000000"])
        metadata["states"] = " ".join(words)
    safetensors.torch.save_file(tensors, path, {**metadata, "crc32": checksum(tensors, metadata["states"])})


def edit_record(run, rng):
    path = run / rng.choice(["history.jsonl", "history.jsonl", "events.jsonl", "events.jsonl", "summary.json"])
    lines = path.read_bytes().splitlines() if path.suffix == ".jsonl" else [path.read_bytes()]
    number = rng.randrange(len(lines))
    lines[number] = edited(lines[number], rng) if rng.random() < 0.8 else rng.choice([b"", b"1", b"\0", DEEP.encode()])
    path.write_bytes(b"\n".join(lines) + b"\n")


@contextlib.contextmanager
def capped(seconds=20, more_bytes=1 << 30):
    def give_up(*_):
        pytest.fail(f"still going after {seconds} s")

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGALRM, give_up)
    with contextlib.suppress(FileNotFoundError):  # only Linux says how much is in use
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + more_bytes, limits[1]))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    spec = toy_job(num_rounds=5, trainer=CountsInCohorts, evaluate={"best": {"metric": "turns", "mode": "max"}})
    return interrupted(spec, folder / "run", 4), outcome(fedctl.run(spec, folder / "unbroken").path)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", id)


def spoiled_copies(stored, spoil):
    for case in range(CASES):
        print("case", case)
        shutil.rmtree("run", ignore_errors=True)
        spoil(shutil.copytree(stored, Path("run")), random.Random(f"{SEED} {case}"))
        yield Path("run")


@pytest.mark.parametrize("spoil", [damage_bytes, edit_header])
def test_no_one_damaged_file_changes_the_result(stored, spoil):
    for run in spoiled_copies(stored[0], spoil):
        with capped():
            fedctl.resume(run)
        assert outcome(run) == stored[1]


@pytest.mark.parametrize("spoil", [edit_with_checksum, edit_record])
def test_an_edited_run_resumes_or_is_refused_and_loses_nothing(stored, spoil):
    for run in spoiled_copies(stored[0], spoil):
        before = contents(run)
        try:
            with capped():
                fedctl.resume(run)
        except fedctl.SpecError:
            assert {path for path in before if path.read_bytes() != before[path]} <= {run / "events.jsonl"}
        except fedctl.JobError as error:  # only the workflow and trainer know what their own values should be
            assert json.loads((run / "summary.json").read_text())["error"] == str(error)
            assert checkpoints(run)


def test_a_report_on_an_edited_run_is_written_or_refused(stored, monkeypatch):
    from fedctl_plugins.report.page import write_report

    monkeypatch.setattr(pytest.importorskip("plotly.offline"), "get_plotlyjs", str)  # 5 MB a page
    for run in spoiled_copies(stored[0], edit_record):
        with capped(), contextlib.suppress(fedctl.SpecError):
            write_report([run], run / "report.html")
            assert "</html>" in (run / "report.html").read_text()
