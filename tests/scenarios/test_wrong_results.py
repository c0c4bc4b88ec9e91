"""Cases that federated-learning tools are known to get wrong, in every workflow and with each of its parts."""

from collections import Counter

import pytest
import safetensors.torch
import torch
from scenarios_kit import AVERAGING, FAINT_NOISE, VARIANTS, Everything, each_variant, each_workflow, run, weight
from torch import nn

import fedctl
from fedctl import FLModel, JobError
from support import events

# The weight and the buffer, once two clients have returned 0 and 4 for both. The others give 2 and 2.
AFTER_0_AND_4 = {
    "cyclic": (4, 4),
    "fedasync": (4 * 0.6 / 2**0.5,) * 2,
    "adam": (0.1 * 0.2 / (0.2 + 1e-3), 2),
    "yogi": (0.01 * 0.2 / (0.2 + 1e-3), 2),
    "privacy": (2, 0),
}


@each_variant
@pytest.mark.parametrize("as_delta", [False, True])
def test_each_kind_of_tensor_keeps_its_rule(name, as_delta):
    def train(model, client):
        tensors = client.module.state_dict()
        for key in ("w", "f16", "bf16", "mean", "base"):
            tensors[key].fill_(4 * client.index)
        tensors["count"].fill_(Everything.START + 10 + client.index)
        tensors["mask"][0] = True
        params = model.params.like(tensors) - model.params if as_delta else tensors
        return FLModel("DIFF" if as_delta else "FULL", params, num_samples=100_000)  # too many for a float16 sum

    clients = {"count": 2, "reply_delay": [1, 1.5]}
    result = run(name, train, 2 if name == "fedasync" else 1, clients, model=Everything)
    stored, start = safetensors.torch.load_file(result.path / "model.safetensors"), Everything().state_dict()
    assert {k: (v.dtype, v.shape) for k, v in stored.items()} == {k: (v.dtype, v.shape) for k, v in start.items()}
    Everything().load_state_dict(stored, strict=True)
    assert torch.equal(stored["base"], start["base"])
    assert max(event["bytes"] for kind in ("task_sent", "result_received") for event in events(result.path, kind)) < 99
    expected, buffer = AFTER_0_AND_4.get(name, (2, 2))
    for key, tolerance in {"w": 1e-4, "tied": 1e-4, "f16": 1e-3, "bf16": 1e-2}.items():
        assert stored[key].float().mean().item() == pytest.approx(expected, rel=tolerance)
    assert stored["mean"].item() == pytest.approx(buffer)
    is_released = name != "privacy"
    assert stored["count"].item() == Everything.START + 11 * is_released
    assert stored["mask"].tolist() == [is_released, False, True]


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "privacy"])
def test_what_no_client_changes_stays_exact(name):
    def start():
        module = nn.ParameterDict({"w": torch.linspace(0.1, 3, 100)})
        module.register_buffer("table", torch.linspace(0.1, 3, 100))
        return module

    def train(model, client):
        return FLModel(params=model.params, num_samples=client.index + 3)

    options = {"alpha": 0.3, "round_end_fraction": 0.5} if name == "fedcrdt" else {}
    result = run(name, train, 3, {"count": 9, "reply_delay": "lognormal"}, options, model=start)
    assert result.model.params == start().state_dict()


def returning(*replies):
    """Each client's `w` and its number of examples."""
    return lambda model, client: FLModel(params={"w": [replies[client.index][0]]}, num_samples=replies[client.index][1])


@pytest.mark.parametrize("name", [name for name in AVERAGING if name not in ("median", "trimmed_mean", "scaffold")])
def test_models_are_weighted_by_their_examples(name):
    assert weight(run(name, returning((0.0, 1), (32.0, 31)))) == pytest.approx(31)


@each_variant
def test_a_client_without_data_has_no_say(name):
    one, other = (run(name, returning((1.0, 5), (value, 0), (3.0, 5)), clients=3) for value in (-1e3, 1e3))
    assert weight(one) == weight(other)
    assert name not in AVERAGING or weight(one) == pytest.approx(2)


@each_variant
@pytest.mark.parametrize("bad", [{"w": [float("nan")]}, {"w": [1.0, 1.0]}], ids=["nan", "misshapen"])
def test_a_bad_update_fails_the_job_by_name_or_is_skipped(name, bad):
    def train(model, client):
        return FLModel(params=[bad, {"w": [1.0]}, {"w": [3.0]}][client.index])

    with pytest.raises(JobError, match=r"site-1 failed in round 0(.|\n)*key 'w'"):
        run(name, train, clients=3)
    skipping = run(name, train, clients={"count": 3, "on_error": "skip"})
    assert weight(skipping) == weight(run(name, returning((0.0, 0), (1.0, 1), (3.0, 1)), clients=3))
    assert name not in AVERAGING or weight(skipping) == pytest.approx(2)


@each_workflow
def test_a_clients_state_counts_its_delivered_turns(name):
    turns = Counter()

    def train(model, client):
        client.state["turns"] = client.state.get("turns", 0) + 1
        client.state["total"] = client.state.get("total", torch.zeros(2)) + 1
        return FLModel(params=model.params, metrics={"turns": client.state["turns"], "total": client.state["total"][1]})

    class Checks:
        @fedctl.hookimpl
        def after_receive(self, task_name, result):
            if task_name == "train" and result.error is None:
                turns[result.client] += 1
                assert result.metrics == {"turns": turns[result.client], "total": turns[result.client]}

    clients = {"count": 10, "dropout": 0.2, "reply_delay": "lognormal"}
    run(name, train, 40 if name in ("fedasync", "fedbuff") else 5, clients, plugins=[Checks()])
    assert turns.total() >= 30


@pytest.mark.parametrize(
    ("name", "expected"), [("fedavg", 3), ("cyclic", 3), ("scaffold", 3), ("cross_site", 3), ("gossip", 1.5)]
)
def test_a_synchronous_workflow_ignores_a_late_reply(name, expected):
    def train(model, client):
        return FLModel("DIFF", {"w": [[1.0, 100.0][client.index]]})

    result = run(name, train, 3, {"count": 2, "reply_delay": [1, 3]}, {"timeout": 2})
    assert weight(result) == expected


@pytest.mark.parametrize(
    "workflow",
    [
        {"type": "fedasync", "alpha": 0.01},
        {"type": "fedbuff", "server_lr": 0.01},
        {"type": "fedcrdt", "alpha": 0.01},
        {"type": "scaffold", "server_lr": 0.01},
        {"type": "fedavg", "server_optimizer": {"type": "momentum", "lr": 0.01, "momentum": 0}},
        {"type": "fedavg", "server_optimizer": {"type": "adagrad", "lr": 0.003}},
        {"type": "fedavg", "privacy": {**FAINT_NOISE, "clip_norm": 0.003}},
    ],
    ids=["fedasync", "fedbuff", "fedcrdt", "scaffold", "momentum", "adagrad", "privacy"],
)
def test_steps_too_small_for_half_precision_add_up(workflow):
    def reached(dtype):
        def start():
            return nn.ParameterDict({"w": nn.Parameter(torch.ones(1, dtype=dtype))})

        return weight(run(workflow, returning((1.25, 1)), 30, 1, model=start))

    assert 1.02 < reached(torch.bfloat16) == pytest.approx(reached(torch.float32), abs=2**-7)


def test_every_built_in_workflow_and_part_of_one_is_among_the_variants():
    kinds = ("workflow", "aggregator", "filter", "privacy")
    names = {offer.name for offer in fedctl.Registry() if offer.origin == "fedctl" and offer.kind in kinds}
    assert {name for name in names if f"'{name}'" not in str(VARIANTS)} == {"mean"}  # the default
