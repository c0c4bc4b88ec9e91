from collections import Counter

import numpy as np
import pytest
from async_kit import sent, sized, times

import fedctl
from support import Tensors, events, job, workflow


def delays_of(count, reply_delay, rounds=1, **sections):
    """Each client's delay in each round."""
    spec = job(workflow={"type": "fedavg", "num_rounds": rounds}, clients={"count": count, "reply_delay": reply_delay})
    run = fedctl.run({**spec, **sections})
    starts, delays = [0, *times(run)], np.zeros((rounds, count))
    for event in events(run.path, "result_received"):
        delays[event["round"], int(event["client"][5:]) - 1] = event["time"] - starts[event["round"]]
    return delays


def draws(count, repeats, clients, among=None, **sections):
    drawn = []

    def body(self):
        drawn.extend([self.clients[name].index for name in self.sample_clients(count, among)] for _ in range(repeats))

    fedctl.run(job(workflow=workflow(body), clients=clients, **sections))
    return drawn


def refusal(clients, **sections):
    with pytest.raises(fedctl.SpecError) as raised:
        fedctl.run(job(clients=clients, **sections))
    return str(raised.value)


def test_pareto_delays_have_their_tail():
    delays = delays_of(600, {"type": "pareto", "scale": 2, "shape": 1})
    assert delays.min() >= 2
    assert [(delays > x).mean() for x in (4, 20)] == pytest.approx([0.5, 0.1], abs=0.05)


@pytest.mark.parametrize("name", ["pareto", "lognormal"])
@pytest.mark.parametrize("per_client", [False, True])
def test_a_random_delay_belongs_to_the_task_or_the_client(name, per_client):
    first, second = delays_of(5, {"type": name, "per_client": per_client}, rounds=2)
    assert len(set(first)) == 5
    assert np.allclose(first, second) == per_client


def groups(*pairs):
    return {"type": "groups", "groups": [{"fraction": fraction, "delay": delay} for fraction, delay in pairs]}


def test_groups_take_fractions_that_sum_to_1_only_within_rounding():
    assert delays_of(10, groups((0.7, 1), (0.2, 5), (0.1, 30))).tolist() == [[1] * 7 + [5] * 2 + [30]]


def test_a_device_takes_the_models_own_size_and_each_clients_data():
    device = {"type": "device", "computation": [10, 20], "communication": 16}
    sections = {"data": {"type": sized, "sizes": [100, 50]}, "model": {"type": Tensors, "w": [0.0] * 1000}}
    assert delays_of(2, device, **sections).tolist() == [[3 + 2 * 32 / 16] * 2]
    assert len(set(delays_of(2, {**device, "sigma": 1}, **sections)[0])) == 2


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ({"reply_delay": groups((0.5, 1), (0.4, 2))}, "sum to 0.9"),
        ({"reply_delay": groups((0.99, 1), (0.01, 2))}, "clients.reply_delay.groups[1].fraction"),
        ({"reply_delay": {"type": "groups", "groups": [{"fraction": 1, "dealy": 1}]}}, "dealy"),
        ({"reply_delay": {"type": "device", "computation": [1, 2]}}, "has 2 entries, but there are 4"),
        ({"reply_delay": "device"}, "the job needs data"),
        ({"sampler": "weighted"}, "the job needs data"),
        ({"sampler": "group", "reply_delay": lambda: lambda client, rng: 1}, "typical(count)"),
        ({"offline": {"type": "periods", "clients": {"site-9": []}}}, "no such client"),
        ({"offline": {"type": "periods", "clients": {"site-1": [[3, 2]]}}}, "an end after it"),
    ],
)
def test_bad_behaviour_is_refused(clients, message):
    assert message in refusal({"count": 4, **clients})


@pytest.mark.parametrize("count", [1, 2])  # by trying clients at random, and by visiting all
@pytest.mark.parametrize(
    ("sampler", "weights"), [("uniform", [1, 1, 1, 1]), ("weighted", [1, 0, 3, 6]), ("responsiveness", [1, 2, 3, 4])]
)
def test_chances_are_in_proportion(sampler, weights, count):
    clients = {"count": 4, "sampler": sampler, "reply_delay": [1, 4, 9, 16]}
    drawn = draws(count, 2000, clients, data={"type": sized, "sizes": [1, 0, 3, 6]})
    assert all(len(set(chosen)) == count for chosen in drawn)
    firsts = Counter(chosen[0] for chosen in drawn)
    assert [firsts[index] / 2000 for index in range(4)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


def test_the_group_sampler_draws_clients_of_one_speed_and_visits_all():
    delays = [index * 7 % 30 for index in range(30)]
    drawn = draws(3, 20, {"count": 30, "sampler": "group", "reply_delay": delays})
    assert all(len({delays[index] // 3 for index in chosen}) == 1 for chosen in drawn)
    assert sorted(index for chosen in drawn[:10] for index in chosen) == list(range(30))
    assert drawn[:10] != drawn[10:]


@pytest.mark.parametrize("sampler", ["uniform", "weighted", "group", "responsiveness"])
def test_a_sampler_gives_all_the_idle_clients_when_they_are_too_few(sampler):
    def body(self):
        self.send_model(data=self.load_model(), targets=self.clients[3:])
        for _ in range(5):
            assert sorted(self.sample_clients(5)) == ["site-1", "site-2", "site-3"]
            assert self.sample_clients(1, among=["site-2", "site-9"]) == ["site-2"]

    data = {"type": sized, "sizes": [0, *range(1, 23)]}
    fedctl.run(job(workflow=workflow(body), clients={"count": 23, "sampler": sampler}, data=data))


def test_going_offline_loses_the_task_and_the_job_waits_for_the_return():
    offline = {"type": "periods", "clients": {"site-1": [[8, 20], [3, 10], [0, 0.5]]}}
    spec = job(
        workflow={"type": "fedasync", "num_rounds": 2}, clients={"count": 1, "reply_delay": 2, "offline": offline}
    )
    run = fedctl.run(spec)
    assert [time for time, _ in sent(run)] == [0.5, 2.5, 20]
    assert [event["time"] for event in events(run.path, "task_lost")] == [3]
    assert times(run) == [2.5, 22]


def test_periodic_clients_are_online_for_their_share_of_the_time():
    online = []

    def body(self):
        for _ in range(40):
            online.append(set(self.sample_clients()))
            self.receive(timeout=1)

    offline = {"type": "periodic", "online_seconds": 3, "offline_seconds": 7}
    fedctl.run(job(workflow=workflow(body), clients={"count": 100, "offline": offline}))
    assert set(Counter(name for names in online for name in names).values()) == {12}
    assert online[:30] == online[10:]
    assert all(15 < len(names) < 45 for names in online)


@pytest.mark.parametrize("name", ["cyclic", "fedavg", "fedasync", "fedbuff", "fedcrdt"])
def test_no_workflow_stalls_on_lost_tasks(name):
    offline = {"type": "periodic", "online_seconds": 3.3, "offline_seconds": 17.1}
    clients = {"count": 3, "reply_delay": "lognormal", "dropout": 0.3, "offline": offline}
    run = fedctl.run(job(workflow={"type": name, "num_rounds": 40}, clients=clients))
    assert len(run.history) == 40
    assert {event["error"][6:] for event in events(run.path, "task_lost")} == {
        "the client dropped out",
        "the client was offline",
    }
