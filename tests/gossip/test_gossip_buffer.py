import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
from gossip_kit import NAMES, on_cpu, tensors
from torch import nn

from fedctl import GossipBuffer, Params
from support import assert_matches, on_each_device, vector_cases


def buffer_for(case, device):
    options, models = case["options"], [tensors(model, device) for model in case["initial"]]
    graph = NAMES[options["topology"]]
    return GossipBuffer(graph, models[0], options["n"], options["peers_per_itr"], options["sync_freq"]), models


def filled(value, size=1, device="cpu"):
    return {"w": torch.full((size,), float(value), device=device)}


def in_threads(learner, count):
    """Each learner's return value, or its exception."""
    results = [None] * count

    def run(rank):
        try:
            results[rank] = learner(rank)
        except Exception as error:
            results[rank] = error

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


@on_each_device
@vector_cases("gala_lockstep")
def test_lockstep_matches_gala(case, device):
    buffer, models = buffer_for(case, device)
    for round_ in case["rounds"]:
        assert all(buffer.write_message(rank, m, case["options"]["rotate"]) for rank, m in enumerate(models))
        for rank, model in enumerate(models):
            assert buffer.aggregate_message(rank, model)
            assert_matches(on_cpu(model), round_["expected"][rank], case)


@on_each_device
@vector_cases("gala_async")
def test_uneven_interleavings_match_gala(case, device):
    buffer, models = buffer_for(case, device)
    for event in case["events"]:
        rank, model = event["rank"], models[event["rank"]]
        if event["op"] == "step":
            model["w"] += tensors(event["add"], device)["w"]
        elif event["op"] == "write":
            assert buffer.write_message(rank, model) == (event["outcome"] == "written")
        else:
            try:
                outcome = "mixed" if buffer.aggregate_message(rank, model, timeout=0) else "deferred"
            except TimeoutError:
                outcome = "would_block"
            assert (outcome, buffer.misses(rank)) == (event["outcome"], event["misses"])
            if "expected" in event:
                assert_matches(on_cpu(model), event["expected"], case)
    for model, expected in zip(models, case["final"], strict=True):
        assert_matches(on_cpu(model), expected, case)


@vector_cases("gala_lockstep")
def test_exchange_keeps_threads_in_exact_lockstep(case):
    buffer, models = buffer_for(case, "cpu")

    def learner(rank):
        pauses = random.Random(rank)
        for round_ in case["rounds"]:
            time.sleep(pauses.random() / 200)
            buffer.exchange(rank, models[rank], case["options"]["rotate"])
            assert_matches(models[rank], round_["expected"][rank], case)

    assert in_threads(learner, len(models)) == [None] * len(models)


@on_each_device
@pytest.mark.parametrize("seed", [*range(24), 59])  # 59 mixes exchange() with uneven rotation
def test_threads_that_pause_and_die_never_hang_or_read_a_torn_message(seed, device):
    plan = random.Random(seed)
    graph, size, length = list(NAMES.values())[seed % 6], 6, 30_000
    peers, sync_freq = 1 if graph == "ring" else plan.randint(1, 2), plan.choice([0, 0, 1, 3, 10**8])
    rotation, exchanges = plan.choice([0, 1, 1, 0.5]), plan.random() < 0.3
    buffer = GossipBuffer(graph, filled(0, length, device), size, peers, sync_freq, timeout=30)
    deaths = {rank: plan.randrange(1, 40) for rank in plan.sample(range(size), plan.randint(0, 3))}

    def learner(rank):
        chance, mixes = random.Random(seed * 10 + rank), 0
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            model = filled(rank, length, device)  # on this stream, or its first fill could land late
            for step in range(40 + rank):
                if step == deaths.get(rank):
                    raise ZeroDivisionError
                model["w"].fill_(1000 * chance.random())
                if chance.random() < 0.2:
                    time.sleep(chance.random() / 500)
                if chance.random() < 0.02:
                    buffer.finish(rank)  # and comes back
                if exchanges:
                    mixes += buffer.exchange(rank, model, chance.random() < rotation)
                else:
                    buffer.write_message(rank, model, chance.random() < rotation)
                    mixes += buffer.aggregate_message(rank, model)
                assert model["w"].max() - model["w"].min() < 1e-3, "a torn message"
        return mixes

    results = in_threads(learner, size)
    expected = [ZeroDivisionError if rank in deaths else int for rank in range(size)]
    assert [type(result) for result in results] == expected, results


def test_an_unread_message_survives_rotation():
    buffer = GossipBuffer("fully_connected", filled(0), 3, sync_freq=5)
    assert buffer.write_message(0, filled(8), rotate=True)
    assert not buffer.write_message(0, filled(100), rotate=True)
    buffer.write_message(2, model := filled(0), rotate=True)
    assert buffer.aggregate_message(2, model)
    assert model["w"].item() == 4


def test_a_wait_times_out_and_names_the_peer():
    buffer = GossipBuffer("ring", model := filled(1), 3, timeout=0.05)
    with pytest.raises(TimeoutError, match=r"learner 0 waited 0.05 s for a message from \[2\]"):
        buffer.aggregate_message(0, model)
    buffer.finish(2)
    assert not buffer.aggregate_message(0, model)
    assert model["w"].item() == 1


def _process_learner(buffer, rank, device, results):
    model = filled(rank, 1000, device)
    for step in range(60):
        buffer.exchange(rank, model)
        if step == 39:
            results.put((rank, model["w"].mean().item()))
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)


@on_each_device
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_processes_agree_and_outlive_a_killed_peer(method, device):
    if (method, device) == ("fork", "cuda"):
        pytest.skip("CUDA does not survive a fork")
    context, buffer = multiprocessing.get_context(method), GossipBuffer("ring", filled(0, 1000, device), 3, timeout=120)
    results = context.SimpleQueue()
    others = [context.Process(target=_process_learner, args=(buffer, rank, device, results)) for rank in (1, 2)]
    for process in others:
        process.start()
    _process_learner(buffer, 0, device, results)
    buffer.finish(0)
    for process in others:
        process.join()
    assert [process.exitcode for process in others] == [-signal.SIGKILL, 0]
    assert dict(results.get() for _ in range(3)) == pytest.approx({0: 1, 1: 1, 2: 1})


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_tensor_of_a_module_is_mixed_by_its_role(dtype, device):
    def module(value):
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)).to(device, dtype)
        net[2].weight = net[0].weight
        net[2].bias.requires_grad_(False)
        for tensor in net.state_dict().values():
            tensor.fill_(value)
        return net

    nets = [module(value) for value in (0, 3, 9)]
    buffer = GossipBuffer("fully_connected", nets[0], 3, peers_per_itr=2)
    for rank, net in enumerate(nets):
        buffer.write_message(rank, net)
    buffer.aggregate_message(0, nets[0])
    values = {name: tensor.flatten()[0].item() for name, tensor in nets[0].state_dict().items()}
    assert values == pytest.approx(dict.fromkeys(values, 4) | {"1.num_batches_tracked": 9, "2.bias": 0})


def test_params_are_mixed_in_place_and_their_snapshots_are_not():
    models = [Params(filled(value)) for value in (0, 2)]
    before, buffer = models[0].snapshot(), GossipBuffer("ring", models[0], 2)
    buffer.write_message(1, models[1])
    buffer.aggregate_message(0, models[0])
    assert (models[0]["w"].item(), before["w"].item()) == (1, 0)


def test_bad_arguments_are_refused_and_change_nothing():
    buffer = GossipBuffer("ring", filled(0), 2)
    for rank, model, message in (
        (-1, filled(0), "rank must be"),
        (0, filled(0, 2), "has shape"),
        (0, {"w": torch.zeros(1, dtype=torch.float64)}, "torch.float64"),
    ):
        with pytest.raises(ValueError, match=message):
            buffer.write_message(rank, model)
    assert buffer.write_message(0, filled(0))
    with pytest.raises(ValueError, match="disconnected"):
        GossipBuffer([(0, 1)], filled(0), 2)


def test_a_buffer_gives_its_descriptors_back():
    before = len(os.listdir("/dev/fd"))
    buffer = GossipBuffer("ring", filled(0), 8)
    buffer.write_message(0, filled(0))
    del buffer
    assert len(os.listdir("/dev/fd")) <= before
