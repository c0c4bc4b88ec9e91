import math

import pytest
import torch
from algorithms_kit import assert_resumes_exactly, mixed_job, replay

import fedctl
from fedctl import Params
from fedctl_plugins.server_optimizers import Adagrad, Adam, Momentum, Yogi, server_step
from support import assert_matches, digits_job, vector_cases

NAMES = ["momentum", "adagrad", "adam", "yogi"]
TYPES = {"FedAvgM": "momentum", "FedAdagrad": "adagrad", "FedYogi": "yogi"}
OPTIONS = {"server_learning_rate": "lr", "server_momentum": "momentum", "eta": "lr"}


class FlowerAdam(Adam):
    """The paper's rule, with Flower's bias correction on its rate."""

    def step(self, params, delta, state):
        t = state["t"] = state.get("t", 1) + 1
        lr = self.lr * math.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t)
        return Adam(lr, self.beta_1, self.beta_2, self.tau, self.initial_v).step(params, delta, state)


@vector_cases("flower_optimizers")
def test_flowers_vectors(case):
    options = {OPTIONS.get(name, name): value for name, value in case["options"].items()}
    if "tau" in options:
        options["initial_v"] = 0
    optimizer = {"type": TYPES.get(case["strategy"], FlowerAdam), **options} if options else None
    for params, round_ in zip(replay(case, server_optimizer=optimizer), case["rounds"], strict=True):
        assert_matches(params, round_["expected"], case)


@pytest.mark.parametrize(
    ("optimizer", "m", "v"),
    [
        (Adagrad(lr=1, tau=3), 4, 9 + 16),
        (Adam(lr=1, tau=3), 0.4, 0.99 * 9 + 0.01 * 16),
        (Yogi(lr=1, tau=3), 0.4, 9 + 0.01 * 16),
    ],
)
def test_the_defaults_are_the_papers_and_inputs_are_left_alone(optimizer, m, v):
    params = Params({"w": [1.0]})
    delta = Params({"w": [5.0]}) - params
    assert optimizer.step(params, delta, {})["w"].item() == pytest.approx(1 + m / (math.sqrt(v) + 3))
    assert (params["w"].item(), delta["w"].item()) == (1, 4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_only_weights_are_optimised(name, dtype):
    workflow = {"type": "fedavg", "num_rounds": 3, "server_optimizer": {"type": name, "lr": 5}}
    params = fedctl.run(mixed_job(workflow, dtype=dtype)).model.params
    wide = fedctl.run(mixed_job(workflow)).model.params
    assert params["w"].dtype is getattr(torch, dtype)
    torch.testing.assert_close(params["w"].real.float(), wide["w"], rtol=5e-3, atol=0)
    assert params["w"][0] != 6 and torch.equal(params["tied"], params["w"])
    assert (params["statistic"].item(), params["count"].item(), params["frozen"].tolist()) == (6, 9, [7, 7])


@pytest.mark.parametrize("name", NAMES)
def test_moments_resume_exactly(name):
    workflow = {"type": "fedavg", "num_rounds": 4, "num_clients": 3, "server_optimizer": name}
    _, replayed = assert_resumes_exactly(digits_job(workflow=workflow))
    assert len(replayed) == 2


def one_weight(value, dtype):
    return Params({"w": torch.tensor([value], dtype=dtype)})


@pytest.mark.parametrize("optimizer", [None, Momentum(momentum=0.0)], ids=["plain", "momentum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_server_step_starts_from_the_params_that_it_is_given(dtype, optimizer):
    state, delta = {}, one_weight(1, dtype) - one_weight(0, dtype)
    for start in (0, 10, 3):
        given = one_weight(start, dtype)
        assert server_step(given, delta, state, optimizer)["w"].item() == start + 1
        assert given["w"].item() == start


def test_steps_too_small_for_half_precision_still_add_up():
    state, params = {}, one_weight(1, torch.bfloat16)
    delta = one_weight(2**-10, torch.bfloat16) - one_weight(0, torch.bfloat16)
    for _ in range(64):
        params = server_step(params, delta, state)
    assert params["w"].item() == 1 + 2**-4
