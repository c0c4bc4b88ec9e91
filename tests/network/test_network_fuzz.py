"""Real messages, damaged at random, sent to a real server and a real site. Also the limits on what they may hold."""

import contextlib
import json
import queue
import random

import grpc
import pytest
import torch
from network_kit import Testbed, counting_job, in_background
from network_parts import too_much

import fedctl
from fedctl_plugins.network import protocol, wire
from fedctl_plugins.network.parcels import ModelParcel, ReplyParcel
from fedctl_plugins.network.protocol import ReplyHeader
from support import wait_until

ODD = [None, True, 0, 1, -1, 2**31, 2**61, 10**400, 1e308, float("nan"), "", "json", "torch.bool", "frozen", "\ud800"]
ODD += [[], {}, [[]], ["long" * 99, 10**9], [2**40, 2**40], [-1, -1], {"tensor": 0}, {"dict": [[None, 1]]}]
MODEL = {"type": "parts:Vector", "size": 3, "frozen": 2}


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key != "delay":  # a site would rightly wait that long
            yield value, key
            yield from places_in(value[key])


def damaged_json(message, rng):
    if rng.random() < 0.1:
        cut = rng.randrange(len(message))
        return message[:cut] + rng.choice([b"", b"[" * 5000, rng.randbytes(1) + message[cut + 1 :]]) or b"{"
    value = json.loads(message)
    places = list(places_in(value))
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(other[other_key] if rng.random() < 0.3 else rng.choice(ODD)))
    return json.dumps(value).encode()


def damaged(messages, rng):
    """The messages are JSON but for the last, which ends with the JSON of the values."""
    *texts, body = messages
    match rng.randrange(5):
        case 0:
            return rng.choice([texts, [*texts, body[1:]], [*messages, body], [body, *texts], [*texts, b"", body]])
        case 1 | 2:
            which = rng.randrange(len(texts))
            texts[which] = damaged_json(texts[which], rng)
        case _:
            header = json.loads(texts[0])
            [size] = header["items"]["json"]["shape"]
            document = damaged_json(body[-size:], rng)
            header["items"]["json"]["shape"] = [len(document)]
            texts[0], body = json.dumps(header).encode(), body[:-size] + document
    return [*texts, body]


def rich_reply():
    params = fedctl.Params({"w": torch.ones(3)})
    extras = {"control": params, "delta": params - params, "counts": [torch.arange(3), (1, 2.5)]}
    result = fedctl.FLModel(params=params, metrics={"loss": 0.5, "n": 1}, meta={1: "a"}, num_samples=2, extras=extras)
    reply = ReplyParcel.of(ReplyHeader(), result, params, None, False)
    return [reply.header.encode(), *wire.chunks_of(reply.tensors)]


def clients_of(testbed, *names):
    return [event["client"] for name in names for event in testbed.events(name)]


def test_a_damaged_reply_costs_only_its_own_task(cases=150, seed=0):
    rng, reply = random.Random(seed), rich_reply()
    spec = counting_job(rounds=cases, model=MODEL, clients={"count": 2, "on_error": "skip"})
    with Testbed(spec) as testbed:
        job, honest, rogue = testbed.serve(), testbed.join("site-1"), testbed.impostor("site-2")
        wait_until(lambda: testbed.events("server_listening"))
        greeting = rogue.hello.encode()
        for _ in range(cases // 10):
            assert rogue.attend(damaged_json(greeting, rng)).kind in ("refused", "briefed")
        rogue.attend()
        for _ in range(cases):
            ticket = rogue.fetch().ticket
            try:
                rogue.upload(ticket, damaged(reply, rng))
            except grpc.RpcError as error:
                assert error.details() == "the upload broke off"
                rogue.upload(ticket, reply)
        testbed.finish(job, [honest])
    assert clients_of(testbed, "result_received").count("site-1") == cases
    assert set(clients_of(testbed, "task_lost", "task_failed")) == {"site-2"}
    assert cases / 2 < len(clients_of(testbed, "task_lost", "task_failed")) < cases


def test_a_damaged_task_gives_a_result_or_a_clear_error(monkeypatch, cases=100, seed=0):
    rng, whole = random.Random(seed), ModelParcel.messages

    def messages(parcel, header, held):
        if parcel.model.meta["to"] == "site-2":
            header.layout = f"{rng.random()}"  # so that it is sent each time
            return damaged(list(whole(parcel, header, held)), rng)
        return whole(parcel, header, held)

    class Enriches:
        @fedctl.hookimpl
        def before_send(self, client, model):
            model.extras, model.meta = {"other": model.params - model.params}, {"to": client, "trainer": {"step": 1.0}}

    monkeypatch.setattr(ModelParcel, "messages", messages)
    clients = {"count": 2, "on_error": "skip", "overrides": {"step": [0, 1]}}
    spec = counting_job("parts:WithExtras", rounds=cases, model=MODEL, clients=clients)
    with Testbed(spec) as testbed:
        job, honest, exits = testbed.serve([Enriches()]), testbed.join("site-1"), []
        while error := testbed.join("site-2").exception(60):
            assert isinstance(error, fedctl.JobError)
            assert "the server sent a malformed task" in str(error)
            exits.append(error)
        testbed.finish(job, [honest])
    assert clients_of(testbed, "result_received").count("site-1") == cases
    assert exits
    assert sum("cannot read its task" in event["error"] for event in testbed.events("task_failed")) > cases / 4


@pytest.mark.parametrize(
    ("extra", "limit"), [("text", "the limit is 16 MB"), ("tensors", "the limit is 100,000")], ids=["text", "tensors"]
)
def test_a_sender_refuses_what_is_past_a_limit(extra, limit):
    class Overloads:
        @fedctl.hookimpl
        def before_send(self, model):
            model.extras = too_much(extra)

    spec = counting_job("parts:WithExtras", sites=1, trainer={"type": "parts:Overloads", "extra": extra})
    for sender, plugins in {"its reply cannot be sent": [], "cannot be sent to a site": [Overloads()]}.items():
        with Testbed(spec, sender) as testbed, pytest.raises(fedctl.JobError, match=f"{sender}.*{limit}"):
            testbed.finish(testbed.serve(plugins))


def test_the_server_refuses_too_much_json_and_too_many_calls():
    items, following = wire.listed({"json": torch.zeros(protocol.MAX_JSON_BYTES + 1, dtype=torch.uint8)}, [])
    with Testbed(counting_job(rounds=1)) as testbed, contextlib.ExitStack() as calls:
        job, honest, rogue = testbed.serve(), testbed.join("site-1"), testbed.impostor("site-2")
        wait_until(lambda: testbed.events("site_joined"))
        rogue.attend()
        ticket, ends = rogue.fetch().ticket, queue.SimpleQueue()
        for _ in range(16):  # beside its own, each waiting for a greeting that never comes
            silence = queue.SimpleQueue()
            call = testbed.impostor("site-2").channel.stream_stream("/fedctl.Sites/Attend")(iter(silence.get, None))
            in_background(lambda call=call: list(call)).add_done_callback(ends.put)
            calls.callback(silence.put, None)
        assert "the limit is 16 calls" in ends.get(timeout=60).exception().details()
        calls.close()
        for _ in range(15):
            ends.get(timeout=60)
        rogue.upload(ticket, [ReplyHeader(items=items).encode(), *wire.chunks_of(following)])
        testbed.finish(job, [honest])
    assert "the limit is 16 MB" in testbed.events("task_lost")[0]["error"]
