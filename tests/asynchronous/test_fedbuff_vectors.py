import pytest
from async_kit import TowardsTarget, sized, times

import fedctl
from fedctl import DiscountedMean, FLModel, Params
from support import Saved, Tensors, assert_matches, events, job, vector_cases


def difference(update):
    return FLModel("DIFF", update["delta"], num_samples=update.get("num_samples"), staleness=update["staleness"])


@vector_cases("federatedscope_aggregator")
def test_federatedscope_aggregator(case):
    params = Params(case["initial"])
    for step in case["steps"]:
        mean, updates = DiscountedMean(**case["options"]), [difference(update) for update in step["updates"]]
        for update in updates:
            mean.add(update)
        params = params + mean.result().params
        assert_matches(params, step["expected"], case)
        for update, given in zip(updates, step["updates"], strict=True):
            assert_matches(update.params, given["delta"], case)


@vector_cases("appfl_fedbuff")
def test_appfl_fedbuff(case):
    """Each upload gets a client of its own, sent the model when its base version is current and due at its turn."""
    options, steps = case["options"], case["steps"]
    size, num_rounds = options["buffer_size"], steps[-1]["expected_version"]
    names = [f"site-{number + 1}" for number in range(len(steps))]

    class Script:
        @fedctl.hookimpl
        def sample_clients(self, controller):
            return [
                name
                for name, step in zip(names, steps, strict=True)
                if step["base_version"] == controller.current_round
            ]

    class AddsItsDelta:
        def train(self, model, client):
            return FLModel("DIFF", steps[client.index]["delta"], num_samples=client.index + 1)

    workflow = {
        "type": "fedbuff",
        "num_rounds": num_rounds,
        "min_received_num": size,
        "server_lr": options["server_lr"],
        "staleness_discount_factor": options["staleness"].get("a", 0),
        "ignore_weight": True,
        "broadcast_manner": "after_aggregating",
    }
    delays = [number + 1 - size * step["base_version"] for number, step in enumerate(steps)]
    clients, saves = {"names": names, "reply_delay": delays}, Saved()
    spec = job(workflow=workflow, clients=clients, model={"type": Tensors, **case["initial"]}, trainer=AddsItsDelta)
    run = fedctl.run(spec, plugins=[Script(), saves])

    used = steps[: size * num_rounds]
    assert [event["staleness"] for event in events(run.path, "result_received")] == [s["staleness"] for s in used]
    for params, step in zip(saves.models, used[size - 1 :: size], strict=True):
        assert_matches(params, step["expected"], case)


class Picks:
    """Makes the recorded sampler's choices, once it has checked that the workflow asks for as many."""

    def __init__(self, picks):
        self.picks = iter(picks)

    @fedctl.hookimpl
    def sample_clients(self, num_clients):
        picked = next(self.picks) if num_clients else []
        assert len(picked) == num_clients
        return [f"site-{number}" for number in picked]


def run_course(case, plugins):
    options, clients = dict(case["options"]), case["clients"]
    assert (options.pop("aggregator") == "time_up") == bool(options["time_budget"])
    options |= {"concurrency": options.pop("sample_client_num"), "num_rounds": options.pop("total_round_num")}
    delay = {key: [client[key] for client in clients] for key in ("computation", "communication")}
    spec = job(
        workflow={"type": "fedbuff", **options},
        clients={
            "count": len(clients),
            "reply_delay": {"type": "device", "model_size": case["model_size_kbit"], **delay},
            "config": {f"site-{client['id']}": {"target": client["target"]} for client in clients},
        },
        model={"type": Tensors, **case["initial"]},
        data={"type": sized, "sizes": [client["num_samples"] for client in clients]},
        trainer={"type": TowardsTarget, "lr": case["local_lr"]},
    )
    return fedctl.run(spec, plugins=plugins)


@vector_cases("federatedscope_course")
def test_federatedscope_course(case):
    saves, has_choice = Saved(), case["options"]["sample_client_num"] < len(case["clients"])
    run = run_course(case, [saves, Picks(case["sampler_picks"])] if has_choice else [saves])
    dispatches, arrivals, aggregations = (
        [event for event in case["events"] if event["op"] == op] for op in ("dispatch", "arrive", "aggregate")
    )
    if case["upstream_quirk"]:
        # Both of site-1's replies count here, so the first round ends at the one that upstream overwrote.
        assert times(run)[0] == pytest.approx(next(e["time"] for e in arrivals if e["outcome"] == "replaced"))
        assert [event["client"] for event in events(run.path, "result_received")[:3]] == ["site-1", "site-2", "site-1"]
        return

    assert sorted((e["client"], e["round"], e["time"]) for e in events(run.path, "task_sent")) == [
        (client, number, pytest.approx(time))
        for client, number, time in sorted(
            (f"site-{k}", e["round"], e["time"]) for e in dispatches for k in e["clients"]
        )
    ]
    assert [(e["time"], e["client"], e["round"] - e["staleness"]) for e in events(run.path, "result_received")] == [
        (pytest.approx(e["time"]), f"site-{e['client']}", e["from_round"]) for e in arrivals
    ]
    assert times(run) == pytest.approx([event["time"] for event in aggregations])
    for params, event in zip(saves.models, aggregations, strict=True):
        assert_matches(params, event["model"], case)
