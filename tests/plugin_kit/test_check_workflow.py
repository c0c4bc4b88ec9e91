import random
import time

import pytest

import fedctl
from fedctl.testing import CheckError, check_workflow

CHECKS = ["workers", "dropouts", "resume", "leaks"]
BUILT_IN = [offer.name for offer in fedctl.Registry() if (offer.kind, offer.origin) == ("workflow", "fedctl")]


def only(check):
    return [other for other in CHECKS if other != check]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_ins_pass(name):
    options = {"fedbuff": {"concurrency": 4, "min_received_num": 2}}.get(name, {})
    assert check_workflow({"type": name, "num_rounds": 6, **options}) == CHECKS


class Sound(fedctl.ModelController):
    resumable = True

    def __init__(self, num_rounds: int = 4):
        super().__init__()
        self.num_rounds = num_rounds

    def run(self):
        model = self.load_model()
        for _ in self.rounds(self.num_rounds):
            for result in self.ask(model):
                model.params = model.params.lerp(result.params, self.rate())
            self.save_model(model)

    def ask(self, model):
        return self.send_model_and_wait(data=model, targets=self.sample_clients(1))

    def rate(self):
        return self.rng.random()


class Unseeded(Sound):
    def rate(self):
        return random.random()


class ExpectsAnAnswer(Sound):
    def ask(self, model):
        return [super().ask(model)[0]]


class GivesUpAtOnce(Sound):
    def ask(self, model):
        if len(results := self.send_model_and_wait(data=model)) < len(self.clients):
            raise fedctl.JobError("somebody is missing")
        return results


class WaitsForEver(Sound):
    def ask(self, model):
        results = super().ask(model)
        while not results:
            time.sleep(0.01)
        return results


class Forgetful(Sound):
    steps = 0

    def rate(self):
        self.steps += 1
        return 1 / self.steps


class Hoarder(Sound):
    def ask(self, model):
        vars(self).setdefault("seen", []).extend(results := super().ask(model))
        return results


ARCHIVE = []


class Archivist(Sound):
    def run(self):
        super().run()
        ARCHIVE.append(self.load_model().params * 1.0)


@pytest.mark.parametrize(
    ("faulty", "check", "message"),
    [
        (Unseeded, "workers", "two runs differ: in round 0"),
        (ExpectsAnAnswer, "dropouts", "IndexError"),
        (GivesUpAtOnce, "dropouts", "somebody is missing"),
        (Forgetful, "resume", "resumed after 1 rounds differs"),
        (Hoarder, "leaks", "grew by"),
        (Archivist, "leaks", "outlived the job"),
    ],
)
def test_each_check_catches_its_fault(faulty, check, message):
    with pytest.raises(CheckError, match=message) as caught:
        check_workflow(faulty, skip=only(check))
    assert caught.value.check == check


def test_a_hang_is_a_failure_and_not_a_hang(monkeypatch):
    monkeypatch.setattr("fedctl.embedding.job._GRACE_SECONDS", 0.1)
    check_workflow(Sound, skip=only("dropouts"))  # warms up, so that only the hang meets the timeout
    with pytest.raises(CheckError, match="did not end within 3 seconds"):
        check_workflow(WaitsForEver, skip=only("dropouts"), timeout=3)


def test_checks_that_do_not_apply_are_not_reported_as_passed():
    assert check_workflow(type("Once", (Forgetful,), {"resumable": False}), skip=only("resume")) == []
    with pytest.raises(ValueError, match="cannot skip"):
        check_workflow(Sound, skip=["leak"])
