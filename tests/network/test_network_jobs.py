"""Jobs that meet no fault."""

import gc
import threading
from pathlib import Path

import psutil
import pytest
import torch
from network_kit import MB, Testbed, counting_job

import fedctl
from deployment import Deployment
from support import DIGITS_JOB, cli, wait_until, write_job


def test_three_commands_give_the_simulations_model():
    spec = {**DIGITS_JOB, "clients": {"count": 2}, "trainer": {**DIGITS_JOB["trainer"], "cohort": 1}}
    simulated = fedctl.run(write_job(spec), set={"executor.workers": 0})
    with Deployment(spec, share_data=True) as deployment:
        early = deployment.site("site-1")
        wait_until(lambda: "waiting for the server" in early.output)
        server = deployment.server()
        wait_until(lambda: deployment.events("site_joined"))
        assert not [link for link in psutil.Process(early.pid).net_connections() if link.status == "LISTEN"]
        for process in (deployment.site("site-2"), early, server):
            process.ends_with(0)
    torch.testing.assert_close(deployment.params, dict(simulated.model.params))
    assert deployment.history[-1]["metrics"] == pytest.approx(simulated.metrics, rel=1e-4)
    joined = deployment.events("site_joined")
    assert sum(event["examples"] for event in joined) == 1437
    assert [(event["epochs"], event["delta_updates"]) for event in joined] == [(1, False)] * 2


def test_every_kind_of_tensor_survives_whole_and_as_a_delta():
    with Testbed(counting_job(rounds=1, model="parts:Mixed", trainer="parts:MixedTrainer")) as testbed:
        sites = [testbed.join("site-1"), testbed.join("site-2", {"clients.delta_updates": True})]
        params = testbed.finish(sites=sites).model.params
    assert {name: tensor.tolist() for name, tensor in params.items()} == {
        "w": [1, 1, 1], "tied": [1, 1, 1], "mean": [2, 2], "count": 11, "mask": [True, True], "nothing": [],
    }  # fmt: skip
    assert params["w"].dtype is torch.bfloat16
    assert {e["client"]: e["delta_updates"] for e in testbed.events("site_joined")} == {"site-1": False, "site-2": True}


@pytest.mark.parametrize("workflow", ["fedavg", "scaffold"])
def test_a_frozen_base_travels_once_at_most(workflow):
    model = {"type": "parts:Vector", "size": MB // 40, "frozen": 10 * MB // 4}
    with Testbed(counting_job(workflow, rounds=4, model=model), workers=1) as testbed:
        expected, relays = testbed.simulated().model.params, [testbed.relay(), testbed.relay()]
        same_base = testbed.join("site-1", relays[0].settings)
        other_base = testbed.join("site-2", {**relays[1].settings, "seed": 5})
        assert testbed.finish(sites=[same_base, other_base]).model.params == expected
    assert [relay.passed["down"] // MB for relay in relays] == [0, 10]
    assert [relay.passed["up"] // MB for relay in relays] == [0, 0]


def test_a_filters_saving_is_real_on_the_wire():
    spec = counting_job(rounds=2, sites=1, size=MB, filters=[{"type": "quantize", "dtype": "int8"}])
    with Testbed(spec) as testbed:
        expected, relay = testbed.simulated().model.params, testbed.relay()
        assert testbed.finish(sites=[testbed.join("site-1", relay.settings)]).model.params == expected
    counted = sum(event["bytes"] for event in testbed.events("result_received"))
    assert 2 * MB < counted < relay.passed["up"] < 2.2 * MB < 8 * MB < relay.passed["down"]


def test_data_stays_at_the_sites_which_then_score_the_model():
    Path("a.txt").write_text("-1 -2 3")
    Path("b.txt").write_text("-1 2 3 4 -5")
    spec = {
        "workflow": {"type": "fedavg", "num_rounds": 2},
        "clients": {"count": 2},
        "model": {"type": "mlp", "sizes": [1, 2]},
        "data": {"type": "parts:rows", "path": "not-on-the-server.txt"},
        "trainer": {"type": "supervised", "cohort": 1},
    }
    files = {"site-1": "a.txt", "site-2": "b.txt"}
    with Testbed(spec, workers=1) as testbed:
        result = testbed.finish(sites=[testbed.join(name, {"data.path": path}) for name, path in files.items()])
        config = {name: {"data": {"path": path}} for name, path in files.items()}
        simulated = testbed.simulated(**{"clients.config": config, "data": {"type": "parts:rows"}})
    assert {event["client"]: event["examples"] for event in testbed.events("site_joined")} == {"site-1": 3, "site-2": 5}
    assert "test_loss" in result.metrics
    assert result.metrics == pytest.approx(simulated.metrics, rel=1e-4)


def test_a_loader_that_fails_on_the_server_is_left_to_the_sites():
    Path("server.txt").write_text("only the sites have numbers")
    Path("site.txt").write_text("1 -1")
    with Testbed(counting_job(sites=1, data={"type": "parts:rows", "path": "server.txt"})) as testbed:
        assert testbed.finish(sites=[testbed.join("site-1", {"data.path": "site.txt"})]).metrics["test_index"] == 0
    assert "without data on the server, after: ValueError" in testbed.events("log")[0]["message"]


def test_a_site_with_a_seed_of_its_own_draws_what_the_server_cannot():
    data = {"type": "digits", "partition": "dirichlet"}
    spec = counting_job(rounds=1, trainer="parts:Draw", model=DIGITS_JOB["model"], data=data)
    with Testbed(spec, share_data=True) as testbed:
        known = testbed.simulated().metrics
        drawn = testbed.finish(sites=[testbed.join("site-1"), testbed.join("site-2", {"seed": 12345})]).metrics
    assert drawn["site-1"] == known["site-1"]
    assert drawn["site-2"] != known["site-2"]
    assert drawn["rows of site-2"] == known["rows of site-2"]
    assert sum(event["examples"] for event in testbed.events("site_joined")) == 1437


def test_delays_and_dropouts_apply_only_when_simulated():
    clients = {"count": 1, "reply_delay": 0.1, "dropout": 0.5}
    with Testbed(counting_job(rounds=6, clients=clients), "on", simulate=True) as testbed:
        simulated, result = testbed.simulated(), testbed.finish()
    assert result.model.params == simulated.model.params
    assert 0 < len(testbed.events("task_lost")) < 6
    assert all(line["time"] >= 0.1 * (line["round"] + 1) for line in result.history)
    with Testbed(counting_job(rounds=6, clients={**clients, "reply_delay": 1000}), "off") as testbed:
        assert testbed.finish().model.params["w"].item() == sum(range(7))


def test_200_sites_stay_connected_and_uploads_wait_for_room():
    class Watch:
        most = 0

        @fedctl.hookimpl
        def after_receive(self, controller):
            hub = controller._session.scheduler.executor._hub
            self.most = max(self.most, hub._reserved)

    with Testbed(counting_job(rounds=2, sites=200, size=MB // 64), upload_buffer_mb=0.2) as testbed:
        job = testbed.serve([watch := Watch()])
        params = testbed.finish(job).model.params
    assert params["w"][-1].item() == pytest.approx(3 * 100.5)
    assert (len(testbed.events("site_joined")), len(testbed.events("result_received"))) == (200, 400)
    assert not testbed.events("site_left")
    assert MB / 16 < watch.most <= 0.2 * MB


@pytest.mark.skipif(psutil.virtual_memory().available < 10e9, reason="needs 10 GB of free memory")
def test_one_tensor_of_2500_mb():
    model = {"type": "parts:marked", "size": 625_000_000}
    spec = {**counting_job(sites=1, model=model, trainer="parts:Echo"), "workflow": "parts:ThereAndBack"}
    with Testbed(spec) as testbed:
        testbed.finish(sites=[testbed.join("site-1", {"seed": 1})])
    assert testbed.events("result_received")[0]["bytes"] >= 2_500_000_000


def test_a_table_must_be_given_its_classes_and_scaling():
    spec = {**DIGITS_JOB, "data": {"type": "table", "path": "rows.csv", "label": "y", "features": ["x"]}}
    refused = cli("validate", write_job({**spec, "executor": "network"}))
    assert refused.returncode == 2
    assert [line.split(": ")[1] for line in refused.stderr.splitlines()] == ["data.classes", "data.scaling"]


def test_jobs_in_one_process_leave_no_threads_or_descriptors():
    def run(folder):
        with Testbed(counting_job(size=MB), folder) as testbed:
            testbed.finish()

    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    run("first")
    threads, descriptors = held()
    for number in range(4):
        run(str(number))
    wait_until(lambda: (now := held())[0] <= threads and now[1] <= descriptors, 20)


@pytest.mark.parametrize("partition", [None, "dirichlet"])
@pytest.mark.parametrize("second", ["1 -2 3 -4", "5 -6 7 -8"], ids=["the-same-file", "another-file"])
def test_a_site_trains_on_all_of_its_data(second, partition):
    spec = counting_job(rounds=1, data={"type": "parts:rows", "path": "ours.txt", "partition": partition})
    with Testbed(spec, "server") as testbed:
        for machine, text in {"server": "1 -2 3 -4", "site-1": "1 -2 3 -4", "site-2": second}.items():
            Path(machine).mkdir(exist_ok=True)
            Path(machine, "parts.py").write_bytes(Path("server/parts.py").read_bytes())
            Path(machine, "ours.txt").write_text(text)
        testbed.finish(sites=[testbed.join(name, {"base": str(Path(name).resolve())}) for name in testbed.names])
    assert [event["examples"] for event in testbed.events("site_joined")] == [4, 4]
