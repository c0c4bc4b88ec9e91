"""What a run directory holds, and what may be done to it between a run and its resume."""

import json
import os
import shutil
import stat
from collections import defaultdict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from resume_kit import checkpoints, contents, interrupted, outcome, toy_job

import fedctl
from fedctl.tensorfile import FILE_DTYPES, from_storable
from support import events, job, read_lines


def many_clients():
    """Everyone has a state within a few rounds, and then a round changes one in ten."""
    return toy_job(workflow={"type": "fedavg", "num_rounds": 40, "num_clients": 2}, clients={"count": 20})


def test_a_checkpoint_writes_only_the_changed_states_and_their_logs_stay_bounded():
    seen = []

    class Watches:
        @fedctl.hookimpl
        def on_event(self, event):
            if event.type == "checkpoint_written":
                seen.append({path.name: path.stat().st_size for path in Path("run/checkpoint").glob("*.states")})

    fedctl.run(many_clients(), "run", plugins=[Watches()])
    one = 16 + len(fedctl.encode_value({"turns": 10, "noise": torch.zeros(1)}))
    assert max(sum(logs.values()) for logs in seen) <= 2 * 1.5 * 20 * one
    final_sizes = {name: size for logs in seen for name, size in logs.items()}
    assert sum(final_sizes.values()) < 40 * 20 * one / 2


@pytest.mark.parametrize("log", [0, 1])
def test_the_two_checkpoints_share_no_log(log):
    run = interrupted(many_clients(), "run", 30)
    os.truncate(sorted(run.glob("checkpoint/*.states"))[log], 100)
    fedctl.resume(run)
    assert events(run, "job_resumed")[0]["rounds"] >= 29
    assert outcome(run) == outcome(fedctl.run(many_clients(), "unbroken", {"checkpoint.every_seconds": 30}).path)


def test_a_checkpoint_that_was_passed_over_cannot_come_back():
    run = interrupted(toy_job(), "run", 5)
    os.truncate(run / "history.jsonl", (run / "history.jsonl").stat().st_size - 1)
    fedctl.resume(run, {"workflow.num_rounds": 4})
    assert [int(path.stem) for path in checkpoints(run)] == [4]


def test_a_users_own_files_among_the_checkpoints_are_left_alone():
    run = interrupted(toy_job(), "run", 3)
    kept = shutil.copy(newest := checkpoints(run)[-1], newest.with_stem(f"{newest.stem} copy"))
    fedctl.resume(run)
    assert kept.exists()


def test_a_damaged_line_of_history_is_named_and_the_run_not_begun_again():
    history = fedctl.run(toy_job(checkpoint={}), "run").path / "history.jsonl"
    history.write_text(history.read_text().replace('"round": 2', '"round" 2'))
    before = contents("run")
    with pytest.raises(fedctl.SpecError, match=r"line 3 of history\.jsonl"):
        fedctl.resume("run")
    assert contents("run") == before


def test_a_long_torn_event_is_dropped_whole():
    with (interrupted(toy_job(), "run", 3) / "events.jsonl").open("a") as file:
        file.write('{"event": "' + "x" * (3 << 20))
    fedctl.resume("run")
    assert len(events("run", "job_started")) == 2


def test_a_run_cannot_be_made_shorter_than_it_is():
    with pytest.raises(fedctl.SpecError, match="is 2, but the run has already done 3"):
        fedctl.resume(interrupted(toy_job(), "run", 3), {"workflow.num_rounds": 2})


OWN_DATA = "import pathlib\ndef load(data_root: str): return list(pathlib.Path(data_root).read_text())"


def test_a_run_goes_on_where_its_code_and_data_have_moved():
    Path("here").mkdir()
    Path("here/mine.py").write_text(OWN_DATA)
    Path("here/rows").write_text("abcdefghijkl")
    spec = toy_job(base="here", data={"type": "mine:load", "data_root": str(Path("here/rows").resolve())})
    expected = outcome(fedctl.run(spec, "unbroken").path)
    interrupted(spec, "here/run", 3)
    there = Path("here").rename("there").resolve()
    summary = (there / "run/summary.json").read_bytes()
    with pytest.raises(fedctl.SpecError, match="--set base="):
        fedctl.resume(there / "run")
    with pytest.raises((fedctl.SpecError, fedctl.JobError), match="here/rows"):
        fedctl.resume(there / "run", {"base": ".."})
    assert (there / "run/summary.json").read_bytes() == summary
    fedctl.resume(there / "run", {"base": "..", "data.data_root": str(there / "rows")})
    assert outcome(there / "run") == expected


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such a name")
def test_a_path_need_not_be_utf_8():
    run = interrupted(toy_job(), "run", 3).rename(os.fsdecode(b"caf\xe9"))
    fedctl.resume(run)
    assert events(run, "job_resumed")[0]["rounds"] == 3


def test_models_follow_the_umask_and_checkpoints_are_the_owners_alone():
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in fedctl.run(toy_job()).path.iterdir()}
    assert modes.pop("checkpoint") == 0o700
    assert set(modes.values()) == {modes["history.jsonl"]}


def test_no_rounds_give_the_initial_model():
    result = fedctl.run(job(workflow={"type": "fedavg", "num_rounds": 0}), "run")
    assert result.model.params == safetensors.torch.load_file("run/model.safetensors") == {"w": torch.zeros(1)}
    assert read_lines("run/history.jsonl") == []
    assert fedctl.resume("run", {"workflow.num_rounds": 2}).model.params["w"].item() == 2


def test_a_model_that_safetensors_cannot_hold_is_refused_before_it_trains():
    with pytest.raises(fedctl.SpecError, match=r"'weight', which is torch\.complex128"):
        fedctl.run(job(model=lambda: torch.nn.Linear(1, 1, dtype=torch.complex128)), "run")
    assert json.loads(Path("run/summary.json").read_text())["rounds"] == 0


@pytest.mark.parametrize("dtype", sorted({*FILE_DTYPES, torch.complex128}, key=str), ids=str)
def test_a_state_keeps_every_dtype_and_any_strides(dtype):
    whole = torch.arange(6).view(2, 3).to(dtype)
    tensors = [whole, whole.T, whole[0, 1], whole[:0], whole.conj(), whole[:1, 0], whole[0, ::2]]
    encoded = fedctl.encode_value(tensors)
    assert fedctl.from_tensors(from_storable(safetensors.torch.load(encoded)))[1].tolist() == whole.T.tolist()
    for tensor in fedctl.decode_value(encoded):
        tensor.zero_()  # which must not reach the bytes
    for back, tensor in zip(fedctl.decode_value(encoded), tensors, strict=True):
        assert (back.dtype, back.shape, back.tolist()) == (dtype, tensor.shape, tensor.tolist())


def test_what_no_file_could_hold_is_refused_by_key():
    endless = []
    endless.append(endless)
    odd = {"64 deep": endless, "meta": torch.empty(1, device="meta"), "bits8": torch.empty(1, dtype=torch.bits8)}
    odd |= {"would not come back": defaultdict(int)}
    for reason, value in odd.items():
        with pytest.raises(TypeError, match=rf"state\['odd'\].*{reason}"):
            fedctl.encode_value({"odd": value}, "state")
