"""What the tests of embedding share."""

import threading

import torch

import fedctl
from support import job

FOR_EVER = {"type": "fedavg", "num_rounds": 10**9}


class Gate:
    """A plugin that holds its job after the first round, until it is opened."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()

    @fedctl.hookimpl
    def on_event(self, event):
        if event.type == "round_ended":
            self.reached.set()
            assert self._open.wait(60)

    def open(self):
        self._open.set()


class Noisy:
    def train(self, model, client):
        model.params["w"].add_(torch.rand(()))
        return model


def noisy_job(rounds=5, **sections):
    return job(**{"workflow": {"type": "fedavg", "num_rounds": rounds}, "trainer": Noisy, **sections})


def submit_held(engine, spec, **options):
    gate = Gate()
    submitted = engine.submit(spec, plugins=[gate], **options)
    assert gate.reached.wait(60)
    return submitted, gate


def cancel_after_a_round(engine, spec, **options):
    submitted, gate = submit_held(engine, spec, **options)
    submitted.cancel()
    gate.open()
    assert list(submitted.events())[-1].data["status"] == "cancelled"
    return submitted


def first(submitted, event_type):
    return next(event for event in submitted.events() if event.type == event_type)
