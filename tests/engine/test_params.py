import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedctl
from fedctl import FLModel, Layout, Params, WeightedMean


def params_of(module):
    return Params.pack(Layout.of_module(module), module.state_dict(), fedctl.allocator_for(torch.device("cpu")))


def batch_norm(weight, mean, count):
    module = nn.BatchNorm1d(1)
    with torch.no_grad():
        module.weight.fill_(weight), module.running_mean.fill_(mean), module.num_batches_tracked.fill_(count)
    return params_of(module)


def summary(params):
    return tuple(params[key].item() for key in ("weight", "running_mean", "num_batches_tracked"))


@pytest.mark.parametrize(
    "rows",
    [
        [["w", ["aaaaaaaaaa", 10**9], "float32", "weight", None]],
        [["w", [-1], "float32", "weight", None]],
        [["w", [1], "nn", "weight", None]],
        [["w", [1], "float32", "weight", "v"]],
        [["w", [1], "float32", "weight", None]] * 2,
    ],
)
def test_a_layout_that_no_model_has_is_refused(rows):
    with pytest.raises(ValueError, match=r"validation error|twice|tied"):
        Layout.from_json(rows)


def test_tensors_are_views_into_one_buffer():
    params = Params({"a": torch.ones(2, 3), "b": np.zeros(4, dtype=np.float32)})
    assert params["a"].untyped_storage().data_ptr() == params["b"].untyped_storage().data_ptr()
    assert params.flats[0].tolist() == [1] * 6 + [0] * 4


def test_arithmetic():
    a, b = Params({"w": torch.tensor([1.0, 2.0])}), {"w": torch.tensor([3.0, 6.0])}
    assert (a + b)["w"].tolist() == [4, 8]
    assert (a - b)["w"].tolist() == [-2, -4]
    assert (np.float64(2) * a / 4)["w"].tolist() == [0.5, 1]
    assert a.lerp(b, 0.25)["w"].tolist() == [1.5, 3]
    assert sum([a, a, a])["w"].tolist() == [3, 6]
    assert a["w"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="missing key 'w'"):
        a + {}


def test_a_snapshot_shares_memory_until_somebody_could_write():
    params = Params({"w": torch.zeros(3)})
    first = params.snapshot()
    assert first.flats[0].data_ptr() == params.flats[0].data_ptr()
    view = params["w"]
    second, third = params.snapshot(), copy.deepcopy(params)
    view += 1
    params.add_(params)
    assert [p["w"][0].item() for p in (first, second, third, params)] == [0, 0, 0, 2]


def test_assignment_behaves_as_in_a_dict():
    params = batch_norm(1, 0, 0)
    old = params["weight"]
    params["weight"] = old + 1
    assert (params["weight"] - old).item() == 1
    assert params.snapshot().layout is batch_norm(1, 0, 0).layout
    params["extra"] = torch.ones(2)
    del params["bias"]
    assert {"extra", "bias"} & set(params.snapshot()) == {"extra"}


def test_no_delta_extrapolates_statistics():
    base, trained, now = batch_norm(1, 0, 10), batch_norm(2, 4, 11), batch_norm(5, 2, 20)
    delta = trained - base
    assert summary(delta) == (1, 4, 1)
    assert summary(base + delta) == (2, 4, 11)
    assert summary(base + 10 * delta) == (11, 4, 11)
    assert summary(now + 0.5 * delta) == (5.5, 3, 20)
    assert summary(base - 3 * (base - trained)) == (4, 4, 11)
    total = base.zeros_like()
    total += delta
    total += batch_norm(4, 8, 12) - base
    assert summary(base + total / 2) == (3, 6, 12)
    assert summary(base + fedctl.decode_value(fedctl.encode_value(10 * delta))) == (11, 4, 11)


def test_a_mean_written_by_hand_follows_the_roles():
    assert summary(0.5 * batch_norm(1, 0, 10) + 0.5 * batch_norm(3, 4, 11)) == (2, 2, 11)


def test_half_precision_is_summed_wide_and_kept():
    mean = WeightedMean()
    for value in (20.0, 60000.0, 60000.0, 20.0):
        mean.add(FLModel(params={"w": torch.full((2,), value, dtype=torch.float16)}, num_samples=5000))
    result = mean.result().params["w"]
    assert result.dtype is torch.float16
    assert result.tolist() == torch.full((2,), 30010.0).half().tolist()


def test_averaging_leaves_its_inputs_alone_and_keeps_large_integers():
    results = [FLModel(params=Params({"w": torch.tensor([w]), "n": torch.tensor(2**24 + 1)})) for w in (0.0, 2.0)]
    mean = WeightedMean()
    for result in results:
        mean.add(result)
    assert (mean.result().params["w"].item(), mean.result().params["n"].item()) == (1, 2**24 + 1)
    assert [result.params["w"].item() for result in results] == [0, 2]


def test_tied_tensors_count_once_and_frozen_ones_not_at_all():
    module = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    module[1].weight = module[0].weight
    module[2].requires_grad_(False)
    params = params_of(module)
    doubled = params * 2
    assert params.nbytes == 64
    assert doubled["0.weight"].data_ptr() == doubled["1.weight"].data_ptr()
    assert torch.equal(doubled["2.weight"], module[2].weight)
    assert not (doubled - params)["2.weight"].any()
    doubled["2.weight"].zero_()
    assert torch.equal(params["2.weight"], module[2].weight)


def test_a_sum_that_overflows_is_not_mistaken_for_infinity():
    assert Params({"w": torch.full((8,), 3e38)}).non_finite_key() is None
    assert Params({"a": torch.ones(1), "b": torch.tensor([float("nan")])}).non_finite_key() == "b"


def test_state_round_trips_an_optimizer_and_names_what_it_cannot_hold():
    module = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2)).backward()
    optimizer.step()
    value = {"adam": optimizer.state_dict(), "dict": {1: (2.5, None, "x"), "tuple": []}}
    back = fedctl.decode_value(fedctl.encode_value(value))
    assert back["dict"] == value["dict"]
    assert back["adam"]["param_groups"] == value["adam"]["param_groups"]
    torch.testing.assert_close(back["adam"]["state"], value["adam"]["state"], rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"state\['a'\]\[1\] is a set"):
        fedctl.encode_value({"a": [0, {1}]}, "state")
