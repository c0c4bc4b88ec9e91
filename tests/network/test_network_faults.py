"""Sites, links and servers that fail."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from network_kit import MB, Testbed, counting_job

import fedctl
from support import wait_until

SIZE = MB  # weights, so 4 MB a transfer


def results_by_client(testbed):
    clients = [event["client"] for event in testbed.events("result_received")]
    return {name: clients.count(name) for name in testbed.names}


@pytest.mark.parametrize("workflow", ["fedavg", "cyclic"])
def test_a_site_killed_mid_upload_and_links_cut_both_ways_change_nothing(workflow):
    with Testbed(counting_job(workflow, rounds=4, size=SIZE), reconnect_timeout=120) as testbed:
        killed = threading.Event()
        to_kill = testbed.relay(faults=[("up", 10 * MB, lambda: (victim.kill(), victim.wait(), killed.set()))])
        to_cut = testbed.relay(faults=[("down", 6 * MB, lambda: None), ("up", 10 * MB, lambda: None)])
        victim, job = testbed.site("site-1", to_kill.settings), testbed.serve()
        other = testbed.join("site-2", to_cut.settings)
        assert killed.wait(120)
        result = testbed.finish(job, [other, testbed.join("site-1")])
        assert result.model.params == testbed.simulated().model.params
    assert not to_cut.faults
    assert results_by_client(testbed) == {"site-1": 4, "site-2": 4}
    assert sorted(event["client"] for event in testbed.events("site_left")) == ["site-1", "site-2", "site-2"]


@pytest.mark.parametrize("workflow", ["fedavg", "cyclic"])
def test_a_killed_server_resumes_and_the_sites_roll_back(workflow):
    plugins = [{"type": "parts:KillsTheServer", "round": 4}]
    spec = counting_job(workflow, rounds=12, plugins=plugins, checkpoint={"every_seconds": 0})
    with Testbed(spec) as testbed:
        server, sites = testbed.server(), [testbed.join(name, {"plugins": []}) for name in testbed.names]
        server.ends_with(-signal.SIGKILL)
        resumed, simulated = fedctl.resume(testbed.output), testbed.simulated()
        for site in sites:
            site.result(60)
    assert resumed.model.params == simulated.model.params
    assert [line["metrics"] for line in resumed.history] == [line["metrics"] for line in simulated.history]
    assert testbed.events("job_resumed")[0]["rounds"] >= 3
    states = list((testbed.kits / "site-1" / "state").rglob("*.safetensors"))
    assert 1 <= len(states) <= 4
    assert all(b"stays-at-the-site" in path.read_bytes() for path in states)
    assert not any(b"stays-at-the-site" in path.read_bytes() for path in testbed.output.rglob("*") if path.is_file())


def test_a_link_that_falls_silent_is_noticed_and_the_upload_repeated():
    with Testbed(counting_job(sites=1, size=SIZE), liveness_timeout=1, reconnect_timeout=60) as testbed:
        relay = testbed.relay(faults=[("up", 6 * MB, lambda: wait_until(lambda: testbed.events("site_joined")[1:]))])
        result = testbed.finish(sites=[testbed.join("site-1", relay.settings)])
    assert result.model.params["w"].unique().tolist() == [1 + 2 + 3]
    assert not relay.faults


def test_a_slow_link_is_not_a_silent_one():
    with Testbed(counting_job(rounds=1, sites=1, size=SIZE), liveness_timeout=1) as testbed:
        testbed.finish(sites=[testbed.join("site-1", testbed.relay(rate=2 * MB).settings)])
    assert not testbed.events("site_left")


def held_job(workflow, sites, held, **sections):
    """The held sites do not finish a turn until the file `hold` goes."""
    Path("hold").touch()
    config = {name: {"held_by": str(Path("hold").resolve())} for name in held}
    return counting_job(workflow, clients={"count": sites, "config": config}, **sections)


@pytest.mark.parametrize(
    "workflow", [{"type": "cyclic", "num_clients": 4}, {"type": "gossip", "min_responses": 3}, {"type": "fedavg"}]
)
def test_a_dead_site_is_waited_for_once(workflow):
    with Testbed(counting_job(workflow, sites=4), reconnect_timeout=0.3) as testbed:
        job, sites = testbed.serve(), [testbed.join(name) for name in testbed.names[:3]]
        wait_until(lambda: testbed.events("server_listening"))
        dying = testbed.impostor("site-4")
        dying.attend()
        dying.fetch()
        dying.channel.close()
        assert len(testbed.finish(job, sites).history) == 3
    assert [event["client"] for event in testbed.events("task_lost")] == ["site-4"]
    assert [event["client"] for event in testbed.events("site_lost")] == ["site-4"]


def test_below_the_quorum_the_job_fails_and_so_do_its_sites():
    with Testbed(counting_job({"type": "fedavg", "min_responses": 3}, sites=4), reconnect_timeout=0.3) as testbed:
        job, sites = testbed.serve(), [testbed.join(name) for name in testbed.names[:2]]
        wait_until(lambda: testbed.events("server_listening"))
        dying = [testbed.impostor(name) for name in testbed.names[2:]]
        for step in ("attend", "fetch"):
            for site in dying:
                getattr(site, step)()
        for site in dying:
            site.channel.close()
        with pytest.raises(fedctl.JobError, match=r"fell short of 3 results.*site-3.*site-4"):
            job.result(60)
        for site in sites:
            with pytest.raises(fedctl.JobError, match="the job failed"):
                site.result(60)


def test_a_deadline_names_the_sites_that_never_came():
    with Testbed(counting_job(sites=3), join_timeout=0.5) as testbed, pytest.raises(fedctl.JobError) as failure:
        testbed.serve().result(60)
    assert "missing: site-1, site-2, site-3" in str(failure.value)


def test_a_job_whose_sites_have_all_gone_fails_by_name():
    with Testbed(counting_job(sites=1), join_timeout=2, reconnect_timeout=0.1) as testbed:
        job, only = testbed.serve(), testbed.impostor("site-1")
        wait_until(lambda: testbed.events("server_listening"))
        only.attend()
        only.fetch()
        only.channel.close()
        with pytest.raises(fedctl.JobError, match=r"no site that the workflow could use.*missing: site-1"):
            job.result(60)


def test_a_late_site_takes_part_from_the_next_round():
    with Testbed(held_job("fedavg", 2, ["site-1"]), min_sites=1) as testbed:
        job, sites = testbed.serve(), [testbed.join("site-1")]
        wait_until(lambda: sites[0].site.is_training)
        sites.append(testbed.join("site-2"))
        wait_until(lambda: testbed.events("site_joined")[1:])
        Path("hold").unlink()
        testbed.finish(job, sites)
    assert results_by_client(testbed) == {"site-1": 3, "site-2": 2}


def test_a_reply_that_comes_a_round_late_leaves_no_trace():
    class LetsItGo:
        @fedctl.hookimpl
        def sample_clients(self, controller):
            if controller.current_round == 1:
                Path("hold").unlink()
                controller.min_responses = None

        @fedctl.hookimpl
        def after_receive(self, controller):
            if controller.current_round == 0:
                wait_until(lambda: slow.site.is_training)

    with Testbed(held_job({"type": "fedavg", "min_responses": 1}, 2, ["site-2"], rounds=2)) as testbed:
        slow = testbed.join("site-2")
        result = testbed.finish(testbed.serve([LetsItGo()]), [testbed.join("site-1"), slow])
    # Site 1 adds 1, and then 2. Site 2's first turn is forgotten, so its second adds 2 as well.
    assert result.model.params["w"].item() == 3
    assert results_by_client(testbed) == {"site-1": 2, "site-2": 1}


def test_a_straggler_does_not_hold_up_the_scoring():
    class AwaitsTheStraggler:
        @fedctl.hookimpl
        def after_receive(self):
            wait_until(lambda: straggler.site.is_training)

    Path("rows.txt").write_text("1 -1")
    spec = held_job({"type": "fedavg", "min_responses": 1}, 2, ["site-2"], data={"type": "parts:rows", "path": "none"})
    with Testbed(spec, reconnect_timeout=1.5) as testbed:
        prompt, straggler = (testbed.join(name, {"data.path": "rows.txt"}) for name in testbed.names)
        history = testbed.finish(testbed.serve([AwaitsTheStraggler()]), [prompt]).history
        Path("hold").unlink()
        straggler.result(60)
    assert [line["metrics"]["test_index"] for line in history] == [0, 0, 0]
    assert sum("site-2 is still busy" in event["message"] for event in testbed.events("log")) == 3


def test_slow_is_not_dead_and_the_type_of_a_trainers_error_reaches_the_server():
    trainer = {"type": "parts:Stubborn", "seconds": 4}
    spec = counting_job({"type": "fedavg", "min_responses": 2}, clients={"names": ["slow", "raises", "stuck"]})
    with Testbed({**spec, "trainer": trainer}, liveness_timeout=0.4, reconnect_timeout=60) as testbed:
        processes, job = [testbed.site("slow"), testbed.site("stuck")], testbed.serve()
        testbed.join("raises")
        with pytest.raises(fedctl.JobError) as failure:
            job.result(120)
        for process in processes:
            assert "the job failed" in process.ends_with(1)
    assert all(part in str(failure.value) for part in ("raises failed in round 1", "RuntimeError"))
    assert [event["client"] for event in testbed.events("result_received")][:2] == ["raises", "slow"]


def test_a_cancelled_server_frees_its_port_and_its_sites_wait_for_it():
    with Testbed(held_job("fedavg", 1, ["site-1"])) as testbed:
        job, site = testbed.serve(), testbed.join("site-1")
        wait_until(lambda: site.site.is_training)
        job.cancel()
        with pytest.raises(fedctl.JobCancelledError):
            job.result(10)
        Path("hold").unlink()
        assert fedctl.resume(testbed.output).model.params["w"].item() == 1 + 2 + 3
        site.result(60)


def test_a_script_that_outlives_its_server_says_that_it_repeats_turns():
    class Interrupts:
        @fedctl.hookimpl
        def after_receive(self, controller):
            if controller.current_round == 2:
                job.cancel()
                raise fedctl.JobCancelledError

    Path("train.py").write_text("import fedctl.client as c\nwhile c.is_running():\n    c.send(c.receive())")
    with Testbed(counting_job(rounds=4, sites=1, trainer={"type": "script", "path": "train.py"})) as testbed:
        job, site = testbed.serve([Interrupts()]), testbed.join("site-1")
        with pytest.raises(fedctl.JobCancelledError):
            job.result(60)
        fedctl.resume(testbed.output)
        site.result(60)
    assert sum("repeats a turn" in line for line in site.log) == 1


EXITING_HOST = """
import threading, fedctl

def serve():
    threading.main_thread().join()
    print(engine.submit("deployed.json").result().model.params["w"].item())

engine = fedctl.Engine(root="runs", trusted=True)
threading.Thread(target=serve).start()
"""


def test_sites_are_served_after_the_hosts_main_thread_has_returned():
    with Testbed(counting_job(sites=1)) as testbed:
        site = testbed.join("site-1")
        host = subprocess.run([sys.executable, "-c", EXITING_HOST], capture_output=True, text=True, timeout=60)
        assert host.stdout == "6.0\n", host.stderr
        site.result(60)
