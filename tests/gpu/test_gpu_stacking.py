"""What the stacked step does for a GPU. On the CPU, stand-ins play the CUDA graph and the full memory."""

import pytest
import torch
from torch.utils.data import TensorDataset

import fedctl
from fedctl_plugins.supervised import devices
from fedctl_plugins.supervised.stacking import cost, replay
from fedctl_plugins.supervised.stacking.cohort import Stacker
from support import digits_job, events, needs_cuda

OPTIMIZERS = [{"type": "sgd", "lr": 0.05}, {"type": "sgd", "lr": 0.02, "momentum": 0.9}, {"type": "adam"}]


def run(optimizer=OPTIMIZERS[0], cohort=8, **sections):
    trainer = {"type": "supervised", "steps": 12, "batch_size": 8, "optimizer": optimizer, "cohort": cohort}
    result = fedctl.run(digits_job(trainer=trainer, clients={"count": 16}, data="digits", **sections))
    return dict(result.model.params), "\n".join(event["message"] for event in events(result.path, "log"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_faithful_replay_is_trusted_and_changes_nothing(optimizer, monkeypatch):
    expected, replays = run(optimizer)[0], []

    def capture(step):
        step()
        return lambda: replays.append(1) or step()

    monkeypatch.setattr(replay, "capture_for", lambda device: capture)
    weights, log = run(optimizer)
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert len(replays) > 10
    assert "\nreplaying the stacked step" in log


def frozen(step):
    output = step()
    return lambda: output


def doubled(step):
    return lambda: [step(), step()][0]


def broken(step):
    step()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "why"), [(frozen, "differs"), (doubled, "differs"), (broken, "not permitted")])
def test_a_faulty_capture_is_dropped_and_leaves_no_trace(capture, why, monkeypatch):
    expected = run()[0]
    monkeypatch.setattr(replay, "capture_for", lambda device: capture)
    weights, log = run()
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert log.count("not replaying") == 1
    assert why in log


@needs_cuda
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_cuda_graph_trains_as_the_ordinary_loop_does(optimizer):
    weights, log = run(optimizer, executor="gpu")
    torch.testing.assert_close(weights, run(optimizer, cohort=1)[0], atol=2e-3, rtol=0)
    assert "\nreplaying the stacked step" in log


def test_a_cohort_is_halved_until_it_fits(monkeypatch):
    expected, moves = run(cohort=1)[0], Stacker._moves

    def moves_in_little_memory(self, turns):
        if len(turns) > 1:
            raise torch.OutOfMemoryError
        return moves(self, turns)

    monkeypatch.setattr(Stacker, "_moves", moves_in_little_memory)
    weights, log = run()
    torch.testing.assert_close(weights, expected)
    assert "out of memory; now training up to 1 clients" in log
    assert "ordinary loop" not in log


def test_cohorts_and_resident_data_follow_the_free_memory(monkeypatch):
    device, data = torch.device("meta"), [TensorDataset(torch.zeros(1 << 20)) for _ in range(2)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (70 << 30, 80 << 30))
    assert (cost.stack_width(1 << 20, device), cost.stack_width(1 << 30, device)) == (128, 8)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (9 << 20, 80 << 30))
    assert cost.stack_width(1 << 20, device) == 1
    monkeypatch.setattr(devices, "_residents", {})
    assert [devices.resident(dataset, device)[0].is_meta for dataset in data] == [True, False]
    assert devices.resident(data[0], device) is devices.resident(data[0], device)
