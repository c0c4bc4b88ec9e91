import contextlib
from types import SimpleNamespace

import pytest
import torch
from algorithms_kit import assert_resumes_exactly, mixed_job, problems
from hypothesis import given, settings
from hypothesis import strategies as st

import fedctl
from fedctl import FilteredUpdate, Params
from fedctl_plugins.filters import Quantize, TopK
from support import digits_job, events

SIZE = 1000
BASE = Params({"w": torch.zeros(SIZE)})
CHANGE = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
CHAINS = [[Quantize("bf16")], [Quantize()], [TopK(0.01)], [TopK(0.2)], [TopK(0.2), Quantize()]]


def encode(filters, change=CHANGE, client=None):
    return FilteredUpdate.encode(Params({"w": change}), BASE, filters, client or SimpleNamespace(state={}))


def arriving(filters, change=CHANGE, client=None):
    return encode(filters, change, client).decode(BASE, filters)["w"]


def test_quantizing_is_within_half_a_step_of_each_blocks_own_scale():
    change = torch.cat([CHANGE[:256] * 1e6, torch.zeros(256), CHANGE[512:] * 1e-6])
    for got, sent in zip(arriving([Quantize()], change).split(256), change.split(256), strict=True):
        assert (got - sent).abs().max() <= sent.abs().max() / 253
    assert torch.equal(arriving([Quantize("bf16")]), CHANGE.bfloat16().float())


def test_a_large_update_is_quantized_to_its_last_weight():
    change, quantize = CHANGE.repeat(601), Quantize()
    decoded = quantize.decode(quantize.encode({"w": change}, None), len(change))["w"]
    assert (decoded - change).abs().max() <= change.abs().max() / 253


@pytest.mark.parametrize("fraction", [0.001, 0.01, 0.07, 1])
def test_top_k_keeps_the_largest(fraction):
    places = CHANGE.abs().topk(round(fraction * SIZE)).indices
    assert torch.equal(arriving([TopK(fraction)]), torch.zeros(SIZE).index_copy(0, places, CHANGE[places]))


def test_top_k_sends_no_more_when_values_tie():
    assert arriving([TopK(0.01)], torch.ones(SIZE)).sum() == 10


@pytest.mark.parametrize("filters", CHAINS)
def test_error_feedback_delivers_everything_in_the_end(filters):
    client = SimpleNamespace(state={})
    total = arriving(filters, CHANGE, client) + sum(arriving(filters, torch.zeros(SIZE), client) for _ in range(100))
    torch.testing.assert_close(total, CHANGE)


def test_without_error_feedback_a_client_keeps_nothing():
    client = SimpleNamespace(state={})
    encode([TopK(error_feedback=False), Quantize(error_feedback=False)], client=client)
    assert client.state == {}


def test_error_feedback_does_not_undo_another_filter():
    shift = SimpleNamespace(encode=lambda tensors, _: {k: v + 1 for k, v in tensors.items()}, decode=lambda t, _: t)
    client = SimpleNamespace(state={})
    for filters in ([shift, TopK(1)], [shift, TopK(1)]):
        assert torch.equal(arriving(filters, torch.zeros(SIZE), client), torch.ones(SIZE))


@pytest.mark.parametrize(
    ("filters", "key", "value"),
    [
        ([TopK(0.01)], "weights0.size", torch.tensor(2**50)),
        ([TopK(0.01)], "weights0.size", torch.tensor(SIZE - 1)),
        ([TopK(0.01)], "weights0.places", torch.arange(SIZE - 9, SIZE + 1).int()),
        ([TopK(0.01)], "weights0.places", torch.arange(-1, 9).int()),
        ([TopK(0.01)], "weights0.places", torch.zeros(10).int()),
        ([TopK(0.2)], "weights0.places", torch.full((SIZE // 8,), 255, dtype=torch.uint8)),
        ([Quantize()], "weights0.scales", torch.ones(3)),
        ([Quantize()], "weights0", torch.ones(SIZE + 1, dtype=torch.int8)),
        ([Quantize()], "weights0", torch.ones(SIZE, dtype=torch.complex64)),
    ],
)
def test_a_malformed_update_is_refused(filters, key, value):
    update = encode(filters)
    update.weights[key] = value
    with pytest.raises(ValueError, match=r"top_k|quantize|fit the model"):
        update.decode(BASE, filters)


def test_many_small_tensors_cannot_each_claim_the_models_size():
    update = encode([TopK(0.01)])
    update.weights |= {f"other{name}": tensor for name, tensor in update.weights.items()}
    with pytest.raises(ValueError, match="larger than the model"):
        update.decode(BASE, [TopK(0.01)])


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(), (0,), (1,), (4,), (10,), (125,), (200,), (SIZE,), (10, 1), (2, 500)]


@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(CHAINS), st.data())
def test_decoding_anything_gives_a_model_or_a_value_error(filters, data):
    update = encode(filters)
    name = data.draw(st.sampled_from(sorted(update.weights)))
    del update.weights[name]
    if data.draw(st.booleans()):
        value = torch.full(data.draw(st.sampled_from(SHAPES)), data.draw(st.integers(-1, 2000)))
        update.weights[name] = value.to(data.draw(st.sampled_from(DTYPES)))
    with contextlib.suppress(ValueError):
        assert update.decode(BASE, filters)["w"].shape == (SIZE,)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_buffers_and_counters_travel_exactly(dtype):
    filters = [{"type": "top_k", "fraction": 1}, "quantize"]
    params = fedctl.run(mixed_job({"type": "fedavg", "num_rounds": 2}, dtype=dtype, filters=filters)).model.params
    assert params["w"].dtype is getattr(torch, dtype)
    assert params["w"].tolist() == pytest.approx([4, 4], abs=1e-5)
    assert (params["statistic"].item(), params["count"].item(), params["frozen"].tolist()) == (4, 6, [7, 7])


@pytest.mark.parametrize(
    ("filters", "nbytes"),
    [
        ([], 4 * 1210),
        ([{"type": "quantize", "dtype": "bf16"}], 2 * 1210),
        (["quantize"], 1210 + 4 * 5),
        ([{"type": "top_k", "fraction": 0.01}], 8 * 13 + 8),
        (["top_k", "quantize"], 121 + 4 + 152 + 8),
    ],
)
def test_events_count_the_bytes_that_travel(filters, nbytes):
    result = fedctl.run(digits_job(filters=filters))
    assert {event["bytes"] for event in events(result.path, "result_received")} == {nbytes}


def test_an_order_that_cannot_work_is_refused():
    assert "once" in problems(digits_job(filters=["top_k", "top_k"]))["filters"]
    assert "after top_k" in problems(digits_job(filters=["quantize", "top_k"]))["filters"]


def test_residuals_resume_exactly_and_follow_clients_across_workers():
    sections = {"workflow": {"type": "fedavg", "num_rounds": 5, "num_clients": 4}, "filters": ["top_k", "quantize"]}
    whole, _ = assert_resumes_exactly(digits_job(**sections))
    assert fedctl.run(digits_job(workers=2, **sections)).model.params == whole.model.params
