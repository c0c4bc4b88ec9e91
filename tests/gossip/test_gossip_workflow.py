import random
from collections import Counter

import pytest
import safetensors.torch
import torch
from gossip_kit import NAMES, tensors

import fedctl
from fedctl import FLModel, Params, Swarm, Topology
from support import Tensors, assert_matches, digits_job, events, job, on_each_device, timeless, trainer, vector_cases


def gossip(**options):
    return {"type": "gossip", **options}


def agents(result, count):
    return [safetensors.torch.load_file(result.path / f"models/site-{i + 1}.safetensors") for i in range(count)]


def starting_from(models):
    """A trainer that gives each agent its own values in its first turn, and then does nothing."""

    def train(model, client):
        if not client.state:
            client.state["started"], model.params = True, tensors(models[client.index])
        return model

    return trainer(train)


def turns(result):
    return Counter(event["client"] for event in events(result.path, "result_received"))


@vector_cases("gala_lockstep")
def test_lockstep_matches_gala_whatever_the_order_of_arrival(case):
    options, size = case["options"], case["options"]["n"]
    workflow = gossip(
        topology=NAMES[options["topology"]],
        num_rounds=len(case["rounds"]),
        peers_per_itr=options["peers_per_itr"],
        rotate=options["rotate"],
    )
    clients = {"count": size, "reply_delay": random.Random(0).sample(range(size), size)}
    model = {"type": Tensors, "w": [0.0] * 3}
    result = fedctl.run(job(workflow=workflow, clients=clients, model=model, trainer=starting_from(case["initial"])))
    for agent, expected in zip(agents(result, size), case["rounds"][-1]["expected"], strict=True):
        assert_matches(agent, expected, case)
    rows = torch.stack([agent["w"] for agent in agents(result, size)])
    torch.testing.assert_close(result.model.params["w"], rows.mean(0))
    distance = (rows - rows.mean(0)).square().sum(1).mean().sqrt().item()
    assert result.metrics["consensus_distance"] == pytest.approx(distance, abs=1e-5)


def test_mixing_with_everyone_is_fedavg():
    data = {"type": "digits"}
    everyone = gossip(num_rounds=3, topology="fully_connected", peers_per_itr=2)
    ours, theirs = (
        fedctl.run(digits_job(workflow=workflow, data=data, clients={"count": 3}))
        for workflow in (everyone, {"type": "fedavg", "num_rounds": 3})
    )
    torch.testing.assert_close(dict(ours.model.params), dict(theirs.model.params), atol=1e-4, rtol=0)


@on_each_device
@pytest.mark.parametrize("seed", range(20))
def test_push_sum_conserves_the_mean_on_any_graph_under_any_delays(seed, device):
    chance = random.Random(seed)
    size = chance.randint(2, 9)
    cycle = chance.sample(range(size), size)
    edges = [(cycle[i - 1], cycle[i]) for i in range(size)] + [chance.sample(range(size), 2) for _ in range(size)]
    topology, rotate = (Topology(edges, size, 1), True) if seed % 2 else (Topology(edges, size), False)
    start = Params({"w": torch.zeros(3, dtype=torch.float64, device=device)})
    swarm = Swarm(topology, start, rotate=rotate, sync_freq=chance.choice([0, 1, 4, 10**8]), push_sum=True)
    total, free, speeds = torch.zeros_like(start["w"]), list(range(size)), [chance.uniform(1, 9) for _ in range(size)]
    for turn in range(1500):
        free = free or swarm.release()
        [rank] = chance.choices(free, [speeds[rank] for rank in free])
        free.remove(rank)
        change = total.new_tensor([chance.gauss(0, 1) if turn < 50 else 0 for _ in range(3)])
        total += change
        free += swarm.end_turn(rank, swarm.models[rank] + {"w": change})
        if turn < 60:
            torch.testing.assert_close(swarm.consensus()[0]["w"], total / size)
    for model in swarm.models:
        torch.testing.assert_close(model["w"], total / size, atol=1e-2, rtol=0)


@pytest.mark.parametrize(("mixing", "is_conserved"), [("push_sum", True), ("gala", False)])
def test_under_delays_agents_agree_and_only_push_sum_keeps_the_mean(mixing, is_conserved):
    result = fedctl.run(
        job(
            workflow=gossip(num_rounds=150, sync_freq=3, mixing=mixing),
            clients={"count": 4, "reply_delay": [1, 2, 3, 7]},
            trainer=starting_from([{"w": [value]} for value in (0.0, 1.0, 2.0, 9.0)]),
        )
    )
    assert result.metrics["consensus_distance"] < 1e-3
    assert (result.model.params["w"].item() == pytest.approx(3, abs=1e-4)) == is_conserved


def test_fast_agents_run_ahead_only_as_far_as_sync_freq_lets_them():
    def run(sync_freq):
        clients = {"count": 2, "reply_delay": [1, 100]}
        return fedctl.run(job(workflow=gossip(num_rounds=20, sync_freq=sync_freq), clients=clients))

    lockstep, ahead = run(0), run(3)
    assert turns(lockstep) == {"site-1": 20, "site-2": 20}
    assert turns(ahead) == {"site-1": 32, "site-2": 8}
    assert (lockstep.history[-1]["time"], ahead.history[-1]["time"]) == (2000, 800)


def third_fails(model, client):
    if client.index == 2:
        raise RuntimeError("gone")
    return FLModel(params={"w": model.params["w"] + (client.index if model.current_round == 0 else 0)})


@pytest.mark.parametrize("sync_freq", [0, 2, 10**8])
def test_a_ring_still_agrees_when_an_agent_is_lost_for_good(sync_freq):
    clients = {"count": 4, "on_error": "skip", "reply_delay": [1, 1, 0, 1], "dropout": 0.1}
    spec = job(workflow=gossip(num_rounds=60, sync_freq=sync_freq), clients=clients, trainer=trainer(third_fails))
    result = fedctl.run(spec)
    assert result.history[0]["metrics"]["consensus_distance"] > 0.1 > 1e-3 > result.metrics["consensus_distance"]
    assert min(turns(result).values()) > 40


def test_too_few_agents_fail_the_job():
    clients = {"count": 4, "on_error": "skip"}
    with pytest.raises(fedctl.JobError, match=r"short of 4 results; none came from \['site-3'\]"):
        fedctl.run(job(workflow=gossip(min_responses=4), clients=clients, trainer=trainer(third_fails)))


def test_a_timeout_ends_the_wait_for_a_slow_agent():
    result = fedctl.run(job(workflow=gossip(num_rounds=2, timeout=5), clients={"count": 2, "reply_delay": [1, 1000]}))
    assert (result.history[-1]["time"], result.model.params["w"].item()) == (10, 1)


class StopsAtRound:
    def __init__(self, number):
        self.number = number

    @fedctl.hookimpl
    def after_receive(self, result):
        if result.current_round == self.number:
            raise RuntimeError("cut off")


@pytest.mark.parametrize(
    "options", [{}, {"sync_freq": 2, "topology": "exponential", "rotate": True}, {"sync_freq": 2, "mixing": "push_sum"}]
)
def test_an_interrupted_job_resumes_to_the_same_bits(options):
    clients = {"count": 6, "reply_delay": [1, 2, 3, 1, 5, 2], "dropout": 0.1}
    spec = digits_job(workflow=gossip(num_rounds=6, **options), clients=clients, checkpoint={"every_seconds": 0})
    whole = fedctl.run(spec)
    with pytest.raises(fedctl.JobError, match="cut off"):
        fedctl.run(spec, output="cut", plugins=[StopsAtRound(3)])
    resumed = fedctl.resume("cut")
    assert resumed.model.params == whole.model.params
    assert timeless(resumed.history) == timeless(whole.history)
    torch.testing.assert_close(agents(resumed, 6), agents(whole, 6), atol=0, rtol=0)


def test_edges_name_clients_or_their_indices():
    edges = [["site-1", "site-2"], [1, 0], [1, 2], ["site-3", 1]]
    start = starting_from([{"w": [value]} for value in (0.0, 3.0, 9.0)])
    result = fedctl.run(job(workflow=gossip(num_rounds=1, topology=edges), clients={"count": 3}, trainer=start))
    assert [agent["w"].item() for agent in agents(result, 3)] == [1.5, 4, 6]


@pytest.mark.parametrize("topology", ["fully_connected", "exponential", "bipartite_linear"])
def test_by_default_a_graph_uses_all_of_its_edges(topology):
    start = starting_from([{"w": [value]} for value in (0.0, 1.0, 4.0, 16.0)])
    default, rotating, ring = (
        fedctl.run(job(workflow=gossip(num_rounds=3, **options), clients={"count": 4}, trainer=start)).metrics
        for options in ({"topology": topology}, {"topology": topology, "rotate": True}, {})
    )
    assert default == rotating != ring


def test_one_agent_just_trains():
    result = fedctl.run(job(workflow=gossip(num_rounds=3, topology="exponential"), clients={"count": 1}))
    assert (result.model.params["w"].item(), result.metrics["consensus_distance"]) == (3, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": [[0, 1], [1, 0], [2, 3], [3, 2]]}, "disconnected: nothing from site-1 ever reaches site-3"),
        ({"topology": [[0, 1], [1, 2], [2, 3]]}, "disconnected.*one way"),
        ({"topology": []}, "disconnected"),
        ({"topology": "bipartite_linear", "rotate": False}, "disconnected.*Set rotate"),
        ({"topology": [["site-1", "site-9"]]}, "'site-9' is not a client"),
        ({"peers_per_itr": 2}, "peers_per_itr is 2"),
    ],
)
def test_a_bad_graph_is_refused_up_front(options, message):
    with pytest.raises(fedctl.SpecError, match=f"workflow.topology: .*{message}"):
        fedctl.run(job(workflow=gossip(**options), clients={"count": 4}))
