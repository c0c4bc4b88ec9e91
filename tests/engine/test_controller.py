"""What a workflow can rely on."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedctl
from fedctl import FLModel, JobError
from support import digits_job, events, job, read_lines, trainer, workflow


def counting(model, client):
    client.state["turns"] = client.state.get("turns", 0) + 1
    client.state["total"] = client.state.get("total", torch.zeros(2)) + 1
    return FLModel(params=model.params, metrics={"turns": client.state["turns"], "total": client.state["total"][0]})


def run_with(body, workers=0, **sections):
    return fedctl.run(job(workers, workflow=workflow(body), **sections))


def test_results_come_in_clock_order_with_quorums_and_timeouts():
    def run(self):
        def ask(**options):
            start = self.now
            results = self.send_model_and_wait(data=self.load_model(), **options)
            return [(result.client, result.metrics["turns"]) for result in results], self.now - start

        assert ask() == ([("site-2", 1), ("site-3", 1), ("site-1", 1)], 3000)
        assert ask(min_responses=1) == ([("site-2", 2)], 1000)
        assert ask(timeout=500) == ([], 500)
        assert ask(timeout=1000) == ([("site-2", 3), ("site-3", 2)], 1000)
        assert ask(targets=["site-1"]) == ([("site-1", 2)], 3000)  # its late tasks left no trace
        assert not self.in_flight

    run_with(run, clients={"count": 3, "reply_delay": [3000, 1000, 1000]}, trainer=trainer(counting))


def test_receive():
    def run(self):
        self.send_model(data=self.load_model())
        assert self.sample_clients() == []
        assert (self.receive(timeout=0.5), self.now) == (None, 0.5)
        assert self.receive().client == "site-1"
        assert [task.client for task in self.in_flight] == ["site-2"]
        for _ in range(3):
            self.send_model_and_wait(data=self.load_model(), targets=["site-1"])
        assert len(self.in_flight) == 1  # it ended during the waits, and is still to be received
        assert self.receive().delta["w"].item() == 1
        with pytest.raises(JobError, match="would wait for ever"):
            self.receive()

    run_with(run, clients={"count": 2, "reply_delay": [1, 2]})


def test_callbacks_still_run_when_the_workflow_returns():
    seen = []
    run_with(lambda self: self.send_model(data=self.load_model(), callback=lambda result: seen.append(result.client)))
    assert seen == ["site-1", "site-2"]


@pytest.mark.parametrize("workers", [0, 2])
def test_ownership(workers):
    class Hoarder:
        kept = ()

        def train(self, model, client):
            for params, view, value in self.kept:
                assert params["w"].item() == value
                view.fill_(-99)
            self.kept = [*self.kept, (model.params.snapshot(), model.params["w"], model.params["w"].item())]
            model.params["w"].add_(1)
            return model

    def run(self):
        model, held = self.load_model(), []
        view = model.params["w"]
        for _ in range(20):
            self.send_model(data=model, targets=["site-1"])
            view += 10  # after the send, so the task does not see it
            held.append(self.receive())
        assert [result.params["w"].item() for result in held] == [10 * i + 1 for i in range(20)]
        assert {result.delta["w"].item() for result in held} == {1}

    run_with(run, workers, trainer=Hoarder)


@pytest.mark.parametrize("workers", [0, 3])
def test_state_counts_delivered_turns(workers):
    def run(self):
        turns = dict.fromkeys(self.clients, 0)
        for _ in range(8):
            self.send_model(data=self.load_model())  # so each client has several tasks at once
        while self.in_flight:
            if (result := self.receive()).error is None:
                turns[result.client] += 1
                assert result.metrics == {"turns": turns[result.client], "total": turns[result.client]}
            else:
                assert result.params is None
        assert 30 < sum(turns.values()) < 80

    run_with(run, workers, clients={"count": 10, "dropout": 0.3, "reply_delay": "lognormal"}, trainer=trainer(counting))


def test_unstorable_state_is_refused_by_key():
    def train(model, client):
        client.state["net"] = nn.ReLU()
        return model

    with pytest.raises(JobError, match=r"client.state\['net'\] is a ReLU"):
        fedctl.run(job(trainer=trainer(train)))

    def run(self):
        for _ in self.rounds(2):
            self.state["seen"] = {1}

    with pytest.raises(JobError, match=r"self.state\['seen'\] is a set"):
        fedctl.run(job(workflow=workflow(run, resumable=True)))


def test_sampling():
    def run(self):
        assert self.sample_clients(0) == []
        assert self.sample_clients(1_000_000)[:2] == ["site-1", "site-2"]
        assert len({name for _ in range(5) for name in self.sample_clients(10)}) > 45
        assert set(self.sample_clients(2, among=["site-5", "site-7", "site-9"])) < {"site-5", "site-7", "site-9"}
        assert (self.clients["site-3"].config, self.clients[2].name) == ({"region": "north"}, "site-3")
        with pytest.raises(JobError, match="asked for 1000001 clients"):
            self.sample_clients(1_000_001)
        with pytest.raises(KeyError, match="no client 'site-0'"):
            self.send_model(targets=["site-0"])

    run_with(run, clients={"count": 1_000_000, "config": {"site-3": {"region": "north"}}})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_statistics_job_needs_no_model(workers):
    def histogram(model, client):
        counts = torch.bincount(client.data.tensors[1], minlength=model.meta["bins"])
        return FLModel(extras={"counts": counts + model.extras["offset"]})

    def run(self):
        request = FLModel(meta={"bins": 10}, extras={"offset": torch.zeros((), dtype=torch.int64)})
        total = sum(result.extras["counts"] for result in self.send_model_and_wait("histogram", request))
        self.save_model(FLModel(metrics={"examples": total.sum()}))

    result = run_with(run, workers, model=None, data="digits", trainer=trainer(None, histogram=histogram))
    assert result.metrics == {"examples": 1437}


def test_named_models_are_seeded_apart_and_their_names_stay_names():
    def run(self):
        first, second = self.load_model("a"), self.load_model("../b")
        assert first.params != second.params
        assert first.params == self.load_model("a").params
        self.save_model(second, "../b")

    result = run_with(run, model={"type": "mlp", "sizes": [2, 2]})
    assert [path.name for path in (result.path / "models").iterdir()] == ["..%2Fb.safetensors"]


def test_options_can_differ_by_client_and_by_task():
    class Step:
        def __init__(self, size: float = 1):
            self.size = size

        def train(self, model, client):
            return FLModel(metrics={"size": self.size})

    def run(self):
        for meta, sizes in (({}, [1, 2]), ({"trainer": {"size": 5}}, [5, 5]), ({}, [1, 2])):
            assert [result.metrics["size"] for result in self.send_model_and_wait(data=FLModel(meta=meta))] == sizes

    run_with(run, trainer=Step, clients={"count": 2, "config": {"site-2": {"trainer": {"size": 2}}}})


def test_the_run_directory():
    result = fedctl.run(digits_job(evaluate={"every": 2}))
    assert read_lines(result.path / "history.jsonl") == result.history
    assert [sorted(line["metrics"]) for line in result.history] == [
        ["train_loss"],
        *[["test_accuracy", "test_loss", "train_loss"]] * 2,
    ]
    summary = json.loads((result.path / "summary.json").read_text())
    assert (summary["status"], summary["format_version"], summary["metrics"]) == ("completed", 1, result.metrics)
    assert result.model.params == safetensors.torch.load_file(result.path / "model.safetensors")
    assert len(events(result.path, "result_received")) == 18
    assert "auto" not in (result.path / "job.json").read_text().replace("autocast", "").split('"cohort": ')[1][:8]
    assert fedctl.run(result.path / "job.json").model.params == result.model.params
    with pytest.raises(fedctl.SpecError, match="never overwrites"):
        fedctl.run(digits_job(), output=result.path)


def train_round(self, model):
    [result] = self.send_model_and_wait(data=model, targets=["site-1"])
    model.params = result.params


def own_loop(self):
    model = self.load_model()
    for _ in range(3):
        train_round(self, model)
        self.save_model(model)


def breaks_early(self):
    model = self.load_model()
    for number in self.rounds(10):
        train_round(self, model)
        self.save_model(model)
        if number == 2:
            break


def saves_outside_the_loop(self):
    model = self.load_model()
    self.save_model(model)
    for _ in self.rounds(3):
        train_round(self, model)
    self.save_model(model)


@pytest.mark.parametrize("body", [own_loop, breaks_early, saves_outside_the_loop])
def test_the_last_line_holds_the_final_models_score(body):
    expected = fedctl.run(digits_job(workflow=workflow(own_loop))).metrics
    result = fedctl.run(digits_job(workflow=workflow(body), evaluate={"every": 0}))
    assert [line["round"] for line in read_lines(result.path / "history.jsonl")] == [0, 1, 2]
    assert "test_loss" in expected
    assert result.metrics == expected
    assert "test_loss" not in result.history[1]["metrics"]


@pytest.mark.parametrize("name", [{"type": "fedavg", "num_rounds": 50}, workflow(own_loop)])
def test_stop(name):
    result = fedctl.run(digits_job(workflow=name, stop={"metric": "test_loss", "at_most": 100}))
    assert len(result.history) == 1
    with pytest.raises(JobError, match="nobody reports 'test_acuracy'; did you mean 'test_accuracy'"):
        fedctl.run(digits_job(workflow=name, stop={"metric": "test_acuracy", "at_least": 1}))


def test_clients_own_test_data_is_weighted_by_examples():
    def data(rows: int):
        return TensorDataset(torch.zeros(1)), TensorDataset(torch.zeros(rows))

    def evaluate(model, client):
        return FLModel(metrics={"loss": 32.0 * client.index})

    config = {"site-1": {"data": {"rows": 1}}, "site-2": {"data": {"rows": 31}}}
    scripted = trainer(lambda model, client: model, evaluate=evaluate)
    result = fedctl.run(job(data=data, clients={"count": 2, "config": config}, trainer=scripted))
    assert result.metrics == {"test_loss": 31}


def test_memory_gc_rounds_reaches_a_workflow_that_does_not_name_it():
    result = fedctl.run(job(workflow={"type": "fedavg", "num_rounds": 5, "memory_gc_rounds": 2}))
    assert [event["round"] for event in events(result.path, "memory_cleaned")] == [1, 3]


def test_fedavg_fails_below_its_quorum():
    spec = job(
        workflow={"type": "fedavg", "min_responses": 2, "timeout": 5}, clients={"count": 2, "reply_delay": [1, 9]}
    )
    with pytest.raises(JobError, match="site-2"):
        fedctl.run(spec)


def test_a_result_sent_on_does_not_lend_its_weight_and_metrics():
    def run(self):
        [result] = self.send_model_and_wait(data=FLModel(num_samples=50, metrics={"loss": 3}), targets=["site-1"])
        assert (result.num_samples, result.metrics) == (1, None)

    run_with(run, trainer=trainer(lambda model, client: model))
