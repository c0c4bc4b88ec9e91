"""Who is let in, and what a site that is let in can do."""

import json
import pickle
import stat
import sys
import threading
from pathlib import Path

import grpc
import pytest
import torch
from cryptography import x509
from network_kit import MB, Testbed, counting_job

import fedctl
from fedctl_plugins.network.authority import Authority
from fedctl_plugins.network.commands import provision
from fedctl_plugins.network.kits import SERVER_NAME, Kit, name_in
from fedctl_plugins.network.parcels import ReplyParcel
from fedctl_plugins.network.protocol import Item, ReplyHeader
from fedctl_plugins.network.wire import chunks_of, listed
from support import cli, wait_until, write_job


def serving(testbed):
    job = testbed.serve()
    wait_until(lambda: testbed.events("server_listening"))
    return job


def good_reply(value):
    model = fedctl.FLModel(params=fedctl.Params({"w": torch.tensor([value])}), num_samples=1)
    reply = ReplyParcel.of(ReplyHeader(), model, model.params, None, False)
    return [reply.header.encode(), *chunks_of(reply.tensors)]


def test_provision_writes_private_kits_and_never_overwrites():
    job = write_job(
        {"workflow": "fedavg", "clients": {"names": ["St. Mary's", "../up", "Zürich"]}, "trainer": "support:AddOne"}
    )
    provision(job, Path("kits"))
    kits = sorted(path for path in Path("kits").iterdir() if path.is_dir())
    names = [name_in(x509.load_pem_x509_certificate((kit / "certificate.crt").read_bytes())) for kit in kits]
    assert sorted(names) == sorted([SERVER_NAME, "St. Mary's", "../up", "Zürich"])
    assert {"server", "Zürich"} < {kit.name for kit in kits}
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("kits").rglob("*.key")} == {0o600}
    assert [path.parent.name for path in Path("kits").rglob("authority.key")] == ["kits"]
    with pytest.raises(fedctl.SpecError, match="never overwritten"):
        provision(job, Path("kits"))
    with pytest.raises(fedctl.SpecError, match="cannot issue a kit to 'server'"):
        provision(job, Path("others"), settings=['clients.names=["server"]'])
    with pytest.raises(fedctl.SpecError, match="is not a site's kit"):
        Kit(Path("kits/server"), for_server=False)
    with pytest.raises(fedctl.SpecError, match=r"executor\.kit: cannot read.*fedctl provision"):
        fedctl.run(job, set={"executor": {"type": "network", "kit": "nowhere"}})


def test_only_the_holder_of_a_valid_kit_gets_in_and_the_job_goes_on(capfd):
    with Testbed(counting_job(sites=3)) as testbed, Testbed(counting_job(sites=3), "other") as other:
        job, own = serving(testbed), Kit(testbed.kits / "site-1", for_server=False)

        def holding(folder):
            kit = Kit(testbed.kits / "site-1", for_server=False)
            kit.key, kit.certificate = ((folder / name).read_bytes() for name in ("private.key", "certificate.crt"))
            return kit

        anonymous = Kit(testbed.kits / "site-1", for_server=False)
        anonymous.key = anonymous.certificate = None
        expired = Authority.load(testbed.kits).issue("site-3", days=-0.5)
        for kit in (anonymous, holding(other.kits / "site-1"), holding(expired), holding(testbed.kits / "server")):
            with pytest.raises(grpc.RpcError) as refusal:
                testbed.impostor("site-3", kit).attend()
            assert refusal.value.code() is grpc.StatusCode.UNAVAILABLE
        with pytest.raises(fedctl.SpecError, match="expired"):
            testbed.join("site-3")
        with pytest.raises(fedctl.SpecError, match="not of the job that this kit is for"):
            other.join("site-1", {"executor.address": testbed.address}).result(60)

        as_another = testbed.impostor("site-2", own).attend()
        assert (as_another.kind, as_another.session) == ("refused", None)
        assert "its certificate is that of 'site-1'" in as_another.problems[0][1]
        assert "protocol 1" in testbed.impostor("site-1").attend(b'{"protocol": 1}').problems[0][1]
        assert "malformed" in testbed.impostor("site-1").attend(pickle.dumps({})).problems[0][1]
        with pytest.raises(grpc.RpcError, match="has not joined"):
            testbed.impostor("site-1").fetch("a guess")

        provision(testbed.job, site="site-3")
        assert testbed.finish(job).model.params["w"].item() == 2 * (1 + 2 + 3)
    written = "".join([*capfd.readouterr(), *(path.read_text() for path in testbed.output.glob("*.json*"))])
    assert not any(key.read_text().splitlines()[1] in written for key in testbed.kits.rglob("*.key"))


def test_revoking_a_kit_ends_its_session_and_a_new_one_is_let_in():
    with Testbed(counting_job()) as testbed:
        job, site = testbed.serve(), testbed.join("site-1")
        wait_until(lambda: testbed.events("site_joined"))
        old = testbed.impostor("site-1")
        assert cli("provision", testbed.job, "--revoke", "site-1").returncode == 0
        with pytest.raises(fedctl.JobError, match="revoked"):
            site.result(60)
        provision(testbed.job, site="site-1")
        assert "revoked" in old.attend().problems[0][1]
        testbed.finish(job)


def test_a_different_job_is_refused_by_json_path():
    Path("rows.txt").write_text("1 -1 2 -2")
    Path("copy.txt").write_text("1 -1 2 -2")
    spec = {
        "workflow": {"type": "fedavg", "num_rounds": 1},
        "clients": {"count": 2, "config": {"site-2": {"trainer": {"epochs": 3}}}},
        "model": {"type": "mlp", "sizes": [1, 2]},
        "data": {"type": "parts:rows", "path": "rows.txt"},
        "trainer": {"type": "supervised", "cohort": 1},
    }
    changes = {
        "model.sizes": ([1, 3], "model.sizes[1]"),
        "trainer.optimizer": ({"type": "sgd", "lr": 0.5}, "trainer.optimizer.lr"),
        "data.scale": (2, "data.scale"),
        "data.partition": ("dirichlet", "data.partition"),
        "filters": (["top_k"], "filters"),
        "executor.share_data": (True, "executor.share_data"),
    }
    with Testbed(spec) as testbed:
        job = testbed.serve()
        for setting, (value, path) in changes.items():
            with pytest.raises(fedctl.SpecError) as refusal:
                testbed.join("site-1", {setting: value}).result(60)
            assert [problem.path for problem in refusal.value.errors] == [path]
        agreeing = {"data.path": "copy.txt", "trainer.batch_size": 32, "model.weights": "only-on-the-server"}
        testbed.finish(job, [testbed.join("site-1", agreeing), testbed.join("site-2")])
    assert len(testbed.events("site_refused")) == len(changes)


def with_document(document, **tensors):
    tensors["json"] = torch.frombuffer(
        bytearray(json.dumps({"layouts": [], "value": document}).encode()), dtype=torch.uint8
    )
    items, following = listed(tensors, [])
    return [ReplyHeader(items=items).encode(), *chunks_of(following)]


def test_a_malformed_or_oversized_reply_costs_only_that_task():
    class Marks:
        def __reduce__(self):
            return Path.touch, (Path("unpickled").resolve(),)

    def stalling():
        yield header
        released.wait(60)

    (header, body), released = good_reply(1.0), threading.Event()
    huge = ReplyHeader(items={"0": Item(dtype="torch.uint8", shape=[1 << 40])})
    replies = [
        [pickle.dumps(Marks())],
        [huge.encode()],
        [ReplyHeader(items={"0": Item(dtype="colorsys:rgb_to_hsv", shape=[1])}).encode()],
        [b'{"state": "../../outside"}'],
        [header, body, b"more"],
        [header, body[:1], body[1:]],
        [header],
        [header, bytes(17 * MB)],
        with_document({"import": "colorsys"}),
        with_document([{"dict": []}, None]),
        stalling(),
    ]
    sys.modules.pop("colorsys", None)
    with Testbed(counting_job(rounds=len(replies) + 1), reconnect_timeout=0.5) as testbed:
        job, honest, rogue = serving(testbed), testbed.join("site-1"), testbed.impostor("site-2")
        rogue.attend()
        for number, reply in enumerate([*replies, good_reply(float("nan"))]):
            try:
                rogue.upload(rogue.fetch().ticket, reply)
            except grpc.RpcError:  # it broke off, and the server waits a while for another try
                wait_until(lambda number=number: len(testbed.events("upload_refused")) > number)
        released.set()
        with pytest.raises(fedctl.JobError, match=f"site-2 failed in round {len(replies)}.*\n.*'w' holds NaN"):
            job.result(60)
        honest.exception(60)
    assert [event["client"] for event in testbed.events("task_lost")] == ["site-2"] * len(replies)
    assert testbed.params["w"].item() == sum(range(len(replies) + 1))
    assert not Path("unpickled").exists()
    assert "colorsys" not in sys.modules


def test_a_value_cannot_ask_for_more_memory_than_came_with_it():
    document = json.dumps({"layouts": [], "value": [{"tensor": 0}] * 1000}).encode()
    tensors = {"0": torch.zeros(1000), "json": torch.frombuffer(bytearray(document), dtype=torch.uint8)}
    assert len({tensor.data_ptr() for tensor in fedctl.from_tensors(tensors)}) == 1


def test_an_upload_counts_once_and_only_for_its_own_site():
    with Testbed(counting_job("fedasync", rounds=3)) as testbed:
        job, sites = serving(testbed), [testbed.impostor(name) for name in testbed.names]
        for site in sites:
            site.attend()
        first, late = (site.fetch().ticket for site in sites)
        assert sites[0].upload(late, good_reply(100.0)) == "not wanted"
        assert [sites[0].upload(first, good_reply(1.0)) for _ in range(2)] == ["delivered", "not wanted"]
        assert sites[0].upload(sites[0].fetch().ticket, good_reply(1.0)) == "delivered"
        assert sites[1].upload(late, good_reply(1.0)) == "delivered"
        job.result(60)
    arrivals = [(event["client"], event["staleness"]) for event in testbed.events("result_received")]
    assert arrivals == [("site-1", 0), ("site-1", 0), ("site-2", 2)]
