"""Natural ways of writing things, each of which must give the right result or a clear error."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, random_split

import fedctl
from fedctl import FLModel, JobError, SpecError, hookimpl
from support import digits_job, events, job, trainer, workflow

ONE_ROUND = {"type": "fedavg", "num_rounds": 1}


def test_a_reply_to_train_needs_params():
    with pytest.raises(JobError, match=r"site-1 (.|\n)*has no params"):
        fedctl.run(job(trainer=trainer(lambda model, client: FLModel(metrics={"loss": 1}))))


def test_training_the_module_but_returning_the_task_is_pointed_out(caplog):
    def train(model, client):
        client.module.w.data += 1
        return model

    assert "state_dict()" in events(fedctl.run(job(trainer=trainer(train))).path, "log")[0]["message"]
    [shown] = caplog.messages
    assert "state_dict()" in shown


def test_unfreezing_a_parameter_at_a_client_is_pointed_out():
    def train(model, client):
        return FLModel(params=client.module.requires_grad_().state_dict())

    def model():
        return nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1))

    assert (
        "unfroze '0.weight'" in events(fedctl.run(job(model=model, trainer=trainer(train))).path, "log")[0]["message"]
    )


def test_a_state_dict_that_is_not_all_dense_tensors_is_refused():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"version": 2}

    sparse = nn.Linear(1, 1)
    sparse.register_buffer("edges", torch.eye(2).to_sparse())
    for model, key in ((lambda: Extra(1, 1), "_extra_state"), (lambda: sparse, "edges")):
        with pytest.raises(SpecError, match=f"model: .*{key}"):
            fedctl.run(job(model=model))


def test_a_job_that_has_stopped_working_does_not_complete():
    failing = trainer(lambda model, client: 1 / 0 if model.current_round else model)
    with pytest.raises(JobError, match="since round 1"):
        fedctl.run(job(clients={"count": 2, "on_error": "skip"}, trainer=failing))


def test_many_empty_clients_in_one_round_are_not_a_run_of_failures():
    def train(model, client):
        return FLModel(params={"w": torch.ones(1)}, num_samples=int(client.index == 1100))

    assert fedctl.run(job(workflow=ONE_ROUND, clients={"count": 1101}, trainer=trainer(train))).model.params["w"] == 1


def test_no_trace_of_a_client_stays_in_the_module():
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.bias.requires_grad_(False).zero_()
            self.count = torch.zeros(1)

    def train(model, client):
        module = client.module
        assert (module.bias.item(), module.count.item(), module.weight.dtype) == (0, 0, torch.float32)
        assert torch.autograd.grad(module.weight.sum(), module.weight)[0].item() == 1
        module.bias.data += 1
        module.count += 1
        module.weight.register_hook(lambda gradient: gradient / 2)
        return FLModel(params=module.double().state_dict())

    assert len(fedctl.run(job(model=Net, trainer=trainer(train))).history) == 5


@pytest.mark.parametrize(("dtype", "weight"), [(torch.bfloat16, 1), (torch.float16, 30_000)])
def test_a_mean_written_by_hand_is_summed_in_float32(dtype, weight):
    model = fedctl.Params({"w": torch.full((1,), 3, dtype=dtype)})
    mean = sum(model * weight for _ in range(500)) / (500 * weight)
    assert (mean["w"].dtype, mean["w"].item()) == (dtype, 3)


def test_a_server_step_keeps_counters():
    def run(self):
        model = self.load_model()
        model.params["num_batches_tracked"].fill_(5)
        model.params = model.params - 0.1 * model.params
        self.save_model(model)

    result = fedctl.run(job(workflow=workflow(run), model=lambda: nn.BatchNorm1d(1)))
    assert result.model.params["num_batches_tracked"].item() == 5


def test_changing_a_deltas_weights_keeps_its_buffer_rule():
    def run(self):
        model = self.load_model()
        [result] = self.send_model_and_wait(data=model, targets=["site-1"])
        delta = result.delta
        delta["weight"] *= 0.5
        assert (model.params + 3 * delta)["running_var"].item() == 2

    fedctl.run(job(workflow=workflow(run), model=lambda: nn.BatchNorm1d(1)))


def test_hooks_decide_what_an_aggregator_gets():
    class Replace:
        @hookimpl
        def send_model_and_wait(self, targets):
            return [FLModel(params={"w": torch.tensor([5.0])}, client=client) for client in targets]

    class Drop:
        @hookimpl(wrapper=True)
        def send_model_and_wait(self):
            return (yield)[:1]

    class Veto:
        @hookimpl
        def after_receive(self, result):
            result.error = "quarantined"

    assert fedctl.run(job(plugins=[Replace])).model.params["w"].item() == 5
    assert fedctl.run(job(plugins=[Drop])).model.params == fedctl.run(job(clients={"count": 1})).model.params
    with pytest.raises(JobError, match="quarantined"):
        fedctl.run(job(plugins=[Veto]))


def test_a_save_hook_gets_its_own_model():
    kept = []

    class Keep:
        @hookimpl
        def save_model(self, model):
            model.params["w"].neg_()
            kept.append(model)
            return False

    result = fedctl.run(job(plugins=[Keep]))
    assert [model.params["w"].item() for model in kept] == [-1, -2, -3, -4, -5]
    assert (result.path / "model.safetensors").exists()


def test_plain_functions_serve_as_loss_schedule_and_partition():
    def loss(prediction, target, scale: float = 1):
        return scale * F.cross_entropy(prediction, target)

    def all_to_one(examples, clients, rng, owner: int):
        return [owner] * len(examples)

    settings = {"trainer.loss": {"type": loss, "scale": 2}, "trainer.schedule": lambda number, total: 0.5}
    spec = digits_job(data={"type": "digits", "partition": {"type": all_to_one, "owner": 3}})
    result = fedctl.run(spec, set=settings)
    assert result.metrics["test_loss"] == pytest.approx(2 * fedctl.run(spec).metrics["test_loss"], rel=1e-4)
    assert {e["client"] for e in events(result.path, "result_received") if e["num_samples"]} == {"site-4"}


def rows(count):
    return TensorDataset(torch.randn(count, 4, dtype=torch.float64), torch.arange(count) % 2)


@pytest.mark.parametrize("cohort", [1, "auto"])
def test_batch_norm_copes_with_a_last_batch_of_one_and_with_float64_examples(cohort):
    spec = job(
        workflow=ONE_ROUND,
        clients={"count": 3},
        model=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)),
        data=lambda: [rows(9), rows(8), rows(1)],
        trainer={"type": "supervised", "batch_size": 4, "cohort": cohort},
    )
    result = fedctl.run(spec)
    assert [event["num_samples"] for event in events(result.path, "result_received")] == [9, 8, 0]
    assert result.model.params["0.num_batches_tracked"].item() == 2


@pytest.mark.parametrize("load", [lambda: random_split(rows(10), [8, 2]), lambda: {"train": rows(4), "val": rows(2)}])
def test_held_out_data_is_never_mistaken_or_ignored(load):
    with pytest.raises(SpecError, match="test"):
        fedctl.run(job(data=load))


def test_python_values_in_a_dict_job():
    result = fedctl.run(job(seed=np.int64(3), clients={"names": ("a", "b"), "reply_delay": np.array([1.0, 2.0])}))
    assert json.loads((result.path / "job.json").read_text())["clients"]["reply_delay"] == [1, 2]


def test_an_async_workflow_is_refused():
    async def run(self):
        pass

    with pytest.raises(SpecError, match="not async"):
        fedctl.run(job(workflow=workflow(run)))


def test_a_causal_mask_may_be_a_buffer():
    def masked():
        module = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
        module.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
        return module

    assert torch.equal(fedctl.run(digits_job(model=masked)).model.params["mask"], masked().mask)


@pytest.mark.parametrize("options", [{"type": "fedasync", "alpha": 0.01}, {"type": "fedbuff", "server_lr": 0.01}])
def test_small_steps_add_up_in_half_precision(options):
    def start():
        return nn.ParameterDict({"w": nn.Parameter(torch.ones(1, dtype=torch.bfloat16))})

    goal = trainer(lambda model, client: FLModel(params={"w": torch.tensor([1.25])}))
    result = fedctl.run(job(workflow={**options, "num_rounds": 400}, model=start, trainer=goal))
    assert result.model.params["w"].item() > 1.2


def test_a_workflow_that_saves_now_and_then_resumes_exactly():
    interruptions = [KeyboardInterrupt]

    def run(self):
        model = self.load_model()
        for number in self.rounds(6):
            if number == 4 and interruptions:
                raise interruptions.pop()
            model.params = self.send_model_and_wait(data=model)[0].params
            if number % 3 == 2:
                self.save_model(model)

    sparse = workflow(run, resumable=True)
    with pytest.raises(KeyboardInterrupt):
        fedctl.run(job(workflow=sparse, checkpoint={"every_seconds": 0}), output="out")
    objects = {"workflow.type": sparse, "trainer.type": job()["trainer"], "model.type": job()["model"]}
    assert fedctl.resume("out", set=objects).model.params["w"].item() == 6


def test_tasks_that_nobody_waits_for_are_pointed_out():
    result = fedctl.run(job(workflow=workflow(lambda self: self.send_model())))
    assert "never waited" in events(result.path, "log")[0]["message"]


def test_a_task_can_set_the_learning_rate_by_its_plain_name():
    def run(self):
        model = self.load_model()
        model.meta["trainer"] = {"lr": 0}
        assert self.send_model_and_wait(data=model)[0].delta.norm() == 0

    fedctl.run(digits_job(workflow=workflow(run)))
