from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import fedctl
from fedctl_plugins.data.arrays import arrays
from support import job

X, Y = np.arange(8.0).reshape(4, 2), np.array([0, 1, 1, 0], np.uint8)


def npz(name="a.npz", **values):
    np.savez(name, **{"x": X, "y": Y, **values})
    return Path(name)


def test_both_formats_give_float32_inputs_and_int64_classes():
    safetensors.torch.save_file({"x": torch.tensor(X).bfloat16(), "y": torch.tensor(Y)}, "a.safetensors")
    for path in (npz(), npz("big-endian.npz", x=np.asfortranarray(X.astype(">f8"))), Path("a.safetensors")):
        loaded = arrays(path)
        torch.testing.assert_close(loaded["train"].tensors, (torch.tensor(X).float(), torch.tensor(Y).long()))
        assert loaded["test"] is None


def test_images_with_their_test_set_in_one_file():
    path = npz(x=X.astype(np.uint8), x_test=np.array([[255, 0]], np.uint8), y_test=[0.5])
    loaded = arrays(path, test_features="x_test", test_label="y_test", divide_by=255)
    torch.testing.assert_close(loaded["test"].tensors, (torch.tensor([[1.0, 0]]), torch.tensor([0.5])))


def test_an_array_can_name_the_clients():
    train = arrays(npz(who=["b", "a", "b", "b"]), split_by="who")["train"]
    assert {name: data.tensors[0][:, 0].tolist() for name, data in train.items()} == {"a": [2], "b": [0, 4, 6]}


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {"features": "xx"}, "no array 'xx'; did you mean 'x'"),
        ({"y": Y[:3]}, {}, r"'y' has shape \[3\]"),
        ({"y": 1}, {}, r"'y' has shape \[\]"),
        ({"y": list("abcd")}, {}, "'y': expected real numbers"),
        ({"y": np.array([{}] * 4)}, {}, "cannot read.*pickle"),
        ({"x": np.where(X == 5, 1e300, X)}, {}, "'x': the example at index 2 holds a NaN or an infinity"),
        ({"who": np.ones(4)}, {"split_by": "who"}, "'who': expected a client's name"),
        ({}, {"dtype": "int64"}, "cut off fractions"),
    ],
)
def test_bad_arrays_are_named(values, options, message):
    with pytest.raises(fedctl.SpecError, match=message):
        arrays(npz(**values), **options)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.npy"])
def test_a_file_of_another_kind_is_refused(name):
    Path(name).write_bytes(npz().read_bytes()[:100])
    with pytest.raises(fedctl.SpecError, match=name):
        arrays(Path(name))


def test_a_job_trains_on_a_file_for_each_client():
    npz()
    data = {"type": "arrays", "path": {"site-1": "a.npz", "site-2": "a.npz"}, "test_path": "a.npz"}
    result = fedctl.run(job(data=data, model={"type": "mlp", "sizes": [2, 2]}, trainer="supervised"))
    assert set(result.metrics) == {"train_loss", "test_loss", "test_accuracy"}
