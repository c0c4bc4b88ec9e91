"""The first three workflows against values recorded from NVIDIA FLARE and APPFL."""

import pytest
import torch
from flare_cyclic import Relay

import fedctl
from fedctl import FLModel
from support import Tensors, assert_matches, job, trainer, vector_cases


class Recorder:
    def __init__(self):
        self.saved, self.cleaned = [], []

    @fedctl.hookimpl
    def save_model(self, controller, model):
        self.saved.append((controller.current_round, model.params.snapshot()))

    @fedctl.hookimpl
    def cleanup_memory(self, controller):
        self.cleaned.append(controller.current_round)


def run_case(case, plugins=(), **sections):
    recorder = Recorder()
    result = fedctl.run(job(model={"type": Tensors, **case["initial"]}, **sections), plugins=[recorder, *plugins])
    return result, recorder


@vector_cases("nvflare_cyclic")
@pytest.mark.parametrize("workflow", ["cyclic", Relay])
def test_cyclic(case, workflow):
    hops = []

    def train(model, client):
        hops.append((client.name, model.current_round, model.start_round, model.total_rounds, model.params.snapshot()))
        model.params = model.params.lerp(client.config["target"], case["local_lr"])
        return model

    config = {client["name"]: {"target": client["target"]} for client in case["clients"]}
    result, recorder = run_case(
        case,
        workflow={"type": workflow, **case["options"]},
        clients={"names": list(config), "config": config},
        trainer=trainer(train),
    )
    for (*header, received), hop in zip(hops, case["hops"], strict=True):
        assert header == [hop[key] for key in ("client", "current_round", "start_round", "total_rounds")]
        assert_matches(received, hop["received"], case)
    for (number, params), line, saved in zip(recorder.saved, result.history, case["saved"], strict=True):
        assert number == line["round"] == saved["round"]
        assert_matches(params, saved["model"], case)
    if workflow == "cyclic":
        assert recorder.cleaned == case["cleanup_after_rounds"]


@vector_cases("nvflare_fedavg")
def test_fedavg(case):
    def train(model, client):
        reply = case["rounds"][model.current_round]["results"][client.index]
        meta = {"NUM_STEPS_CURRENT_ROUND": reply["num_steps"]}
        return FLModel(case["options"]["params_type"], reply["params"], metrics=reply["metrics"], meta=meta)

    weights = case["options"]["aggregation_weights"]
    sections = {
        "workflow": {"type": "fedavg", "num_rounds": len(case["rounds"]), "aggregation_weights": weights},
        "clients": {"count": 3},
        "trainer": trainer(train),
    }
    if case["name"] == "missing_key":  # FLARE averages what is there; here it is the client's error
        with pytest.raises(fedctl.JobError, match=r"site-1 (.|\n)*missing key 'b'"):
            run_case(case, **sections)
        return
    result, recorder = run_case(case, **sections)
    for (_, params), line, expected in zip(recorder.saved, result.history, case["rounds"], strict=True):
        assert_matches(params, expected["expected"], case)
        if expected["expected_metrics"] is not None:  # FLARE drops them all when one client has none
            assert line["metrics"] == pytest.approx(expected["expected_metrics"], abs=1e-5)


@vector_cases("appfl_fedasync")
def test_fedasync(case):
    """Each upload is a client of its own, sent its task at the recorded version and timed to arrive in turn."""
    steps = case["steps"]

    class Script:
        @fedctl.hookimpl
        def sample_clients(self, controller):
            starting = (i for i, step in enumerate(steps) if step["base_version"] == controller.current_round)
            return [controller.clients[i] for i in starting]

        @fedctl.hookimpl
        def after_receive(self, controller, result):
            assert result.staleness == steps[controller.current_round]["staleness"]

    _, recorder = run_case(
        case,
        plugins=[Script()],
        workflow={"type": "fedasync", "num_rounds": len(steps), **case["options"]},
        clients={"count": len(steps), "reply_delay": [step["staleness"] + 1 for step in steps]},
        trainer=trainer(lambda model, client: FLModel(params=steps[client.index]["params"])),
    )
    for (_, params), step in zip(recorder.saved, steps, strict=True):
        assert_matches(params, step["expected"], case)


def test_fedasync_discounts_a_stale_upload():
    """Global 0, client 1, alpha 0.6, staleness 3, polynomial 0.5."""
    result = fedctl.run(
        job(
            workflow={"type": "fedasync", "num_rounds": 4},
            clients={"count": 2, "reply_delay": [1, 3.5]},
            trainer=trainer(lambda model, client: FLModel(params={"w": torch.tensor([float(client.index)])})),
        )
    )
    assert result.model.params["w"].item() == pytest.approx(0.3)
    assert [line["time"] for line in result.history] == [1, 2, 3, 3.5]
