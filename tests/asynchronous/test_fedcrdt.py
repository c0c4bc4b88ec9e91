import random
from collections import Counter

import pytest
import torch
from async_kit import Mixed, MovesEverything, sent, sized, times

import fedctl
from fedctl import FLModel, Layout, Params
from fedctl_plugins.crdt import RoundAverage
from support import Saved, Tensors, assert_matches, events, job, trainer, vector_cases


@vector_cases("federer_fedcrdt")
def test_federer_fedcrdt(case):
    sizes, options = case["num_datapoints"], case["options"]
    average = RoundAverage({}, Params(case["initial"]), options["alpha"], sum(sizes) / len(sizes))
    now, uploads = 0, Counter()
    for event in case["events"]:
        if event["op"] == "upload":
            average.add(Params(event["params"]), sizes[event["client"]], now - event["round"])
            uploads[event["round"]] += 1
            average.close_all_but({now - t for t in range(now + 1) if uploads[t] < options["numberClientsPerRound"]})
            assert [t for t in average.open_rounds if uploads[t]] == event["open_rounds"]
        assert_matches(average.view(), event["expected_view"], case)
        if event["op"] == "end_round":
            average.begin_round()
            now += 1


def random_model(rng):
    module = Mixed()
    for name, tensor in module.state_dict().items():
        tensor.fill_(0.3 if name == "frozen" else rng.uniform(0, 50))
    return Params.pack(Layout.of_module(module), module.state_dict(), fedctl.allocator_for(torch.device("cpu")))


@pytest.mark.parametrize("mean_size", [None, 40])
@pytest.mark.parametrize("seed", range(15))
def test_the_view_does_not_depend_on_the_order_of_arrival(seed, mean_size):
    rng = random.Random(seed)
    rounds, alpha, initial = rng.randint(1, 8), rng.uniform(0.05, 1), random_model(rng)
    uploads = [(t, random_model(rng), rng.randint(1, 99)) for t in range(rounds) for _ in range(rng.randint(1, 5))]

    def view_after_some_order():
        average = RoundAverage({}, initial, alpha, mean_size)
        arrivals = [(rng.randrange(upload[0], rounds), upload) for upload in rng.sample(uploads, len(uploads))]
        for now in range(rounds):
            average.begin_round()
            for t, params, examples in (upload for due, upload in arrivals if due == now):
                average.add(params, examples, now - t)
            average.close_all_but({now - upload[0] for due, upload in arrivals if due > now})
        assert not average.open_rounds
        return average.view()

    def by_the_formula(name, scaled):
        value = (1 - alpha) ** rounds * initial[name].item()
        for t in range(rounds):
            own = [(params[name].item(), examples) for number, params, examples in uploads if number == t]
            total = mean_size * len(own) if scaled else sum(examples for _, examples in own)
            value += alpha * (1 - alpha) ** (rounds - 1 - t) * sum(x * examples for x, examples in own) / total
        return value

    for view in (view_after_some_order() for _ in range(5)):
        assert view["w"].item() == pytest.approx(by_the_formula("w", mean_size), rel=1e-5)
        assert view["half_w"].item() == pytest.approx(by_the_formula("half_w", mean_size), rel=1e-3)
        assert view["mean"].item() == pytest.approx(by_the_formula("mean", None), rel=1e-5)
        assert view["count"] == max(params["count"] for params in [initial, *(upload[1] for upload in uploads)])


def fedcrdt(delays, sections=None, plugins=(), **options):
    clients = {"count": len(delays), "reply_delay": delays} if isinstance(delays, list) else delays
    spec = job(workflow={"type": "fedcrdt", **options}, clients=clients, **sections or {})
    return fedctl.run(spec, plugins=plugins)


RETURNS_ITS_NUMBER = {"trainer": trainer(lambda model, client: FLModel(params={"w": [8.0 * (client.index + 1)]}))}


@pytest.mark.parametrize(("max_age", "last"), [(None, 7.5), (2, 7.5), (1, 7)])
def test_a_late_upload_revises_its_own_round_unless_that_is_too_old(max_age, last):
    saves = Saved()
    fedcrdt([1, 2.5], RETURNS_ITS_NUMBER, [saves], num_rounds=3, alpha=0.5, max_age=max_age)
    assert [params["w"].item() for params in saves.models] == [4, 6, last]


def test_a_round_asks_the_idle_clients_and_ends_at_its_fraction():
    run = fedcrdt([1, 2, 3.5, 9], num_rounds=3)
    assert times(run) == [2, 3, 4]
    assert sent(run)[4:] == [(2, "site-1"), (2, "site-2"), (3, "site-1")]


def test_the_fraction_is_not_thrown_by_rounding():
    assert times(fedcrdt(list(range(1, 26)), num_rounds=1, round_end_fraction=0.28)) == [7]


def test_a_lost_client_is_no_longer_counted_among_those_asked():
    offline = {"type": "periods", "clients": {"site-3": [[0.5, None]], "site-4": [[0.5, None]]}}
    assert times(fedcrdt({"count": 4, "reply_delay": [1, 2, 3, 4], "offline": offline}, num_rounds=1)) == [1]


def test_an_unchanged_model_stays_so_through_lost_rounds_and_unequal_data():
    sections = {
        "model": {"type": Tensors, "w": [5.0]},
        "data": {"type": sized, "sizes": [90, 10, 0]},
        "trainer": trainer(lambda model, client: model),
    }
    run = fedcrdt({"count": 3, "reply_delay": "pareto", "dropout": 0.6}, sections, num_rounds=30, num_clients=2)
    assert run.model.params["w"].item() == pytest.approx(5)
    assert len(events(run.path, "task_lost")) > 30


def test_federers_own_weighting_scales_a_large_clients_model():
    sections = {
        "model": {"type": Tensors, "w": [1.0]},
        "data": {"type": sized, "sizes": [90, 10]},
        "trainer": trainer(lambda model, client: model),
    }
    assert fedcrdt([1, 2], sections, num_rounds=1, normalize=False).model.params["w"].item() == pytest.approx(1.2)
    with pytest.raises(fedctl.SpecError, match=r"workflow\.normalize"):
        fedcrdt([1, 2], normalize=False)


@pytest.mark.parametrize("alpha", [0.5, 1])
def test_each_role_keeps_its_rule(alpha):
    run = fedcrdt([1, 1], {"model": Mixed, "trainer": MovesEverything}, num_rounds=1, alpha=alpha, round_end_fraction=1)
    assert {name: tensor.item() for name, tensor in run.model.params.items()} == pytest.approx(
        {"w": alpha, "half_w": alpha, "frozen": 0.3, "mean": 2 * alpha, "count": 11}
    )
    assert run.model.params["half_w"].dtype == torch.float16


def test_only_rounds_with_a_task_outstanding_stay_open():
    class Watch:
        @fedctl.hookimpl
        def save_model(self, controller):
            assert {number - 1 for number in controller.state["open"]} == {task.round for task in controller.in_flight}

    clients = {"count": 12, "reply_delay": "pareto", "dropout": 0.3}
    assert len(fedcrdt(clients, plugins=[Watch()], num_rounds=60, num_clients=4).history) == 60
