import gzip
import math
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import fedctl
from fedctl_plugins.data.digits import digits
from fedctl_plugins.data.idx import idx
from support import FASHION_MNIST, needs_fashion_mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
fuzz = settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def encoded(shape, content):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(content)


GOOD = {IMAGES: encoded((2, 1, 2), [0, 255, 51, 102]), LABELS: encoded((2,), [7, 3])}


def folder(files):
    for old in Path().glob("*ubyte*"):
        old.unlink()
    for name, content in files.items():
        if content is not None:
            Path(name).write_bytes(content)
    return Path()


def test_digits():
    train, test = digits()
    assert (train.tensors[0].shape, len(test)) == ((1437, 1, 8, 8), 360)
    assert (train.tensors[0].min(), train.tensors[0].max()) == (0, 1)
    assert set(train.tensors[1].tolist()) == set(test.tensors[1].tolist()) == set(range(10))


def test_plain_and_gzipped_files():
    tests = {f"emnist-{name.replace('train', 'test')}.gz": gzip.compress(content) for name, content in GOOD.items()}
    for split in idx(folder(GOOD | tests)):
        torch.testing.assert_close(split.tensors, (torch.tensor([[[[0, 1]]], [[[0.2, 0.4]]]]), torch.tensor([7, 3])))
    assert idx(folder(GOOD))[1] is None


@needs_fashion_mnist
def test_fashion_mnist():
    train, test = idx(FASHION_MNIST)
    assert train.tensors[0].shape == (60000, 1, 28, 28)
    assert test.tensors[1].bincount().tolist() == [1000] * 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({IMAGES: None, LABELS: None}, "has no train-images"),
        ({LABELS: None}, "no file of labels"),
        ({LABELS: encoded((1,), [7])}, "2 images.*1 labels"),
        ({IMAGES: GOOD[IMAGES][:-1]}, "shorter"),
        ({IMAGES: GOOD[IMAGES] + b"x"}, "longer"),
        ({IMAGES: GOOD[LABELS]}, "not an IDX file"),
        ({IMAGES: encoded((2**31, 28, 28), [])}, "the limit is 4 GB"),
        ({IMAGES: None, f"{IMAGES}.gz": b"plain"}, "cannot read"),
        ({f"other-{IMAGES}": GOOD[IMAGES]}, "more than one dataset"),
    ],
)
def test_bad_files_are_named(changes, message):
    with pytest.raises(fedctl.SpecError, match=message):
        idx(folder(GOOD | changes))


@fuzz
@given(st.tuples(*[st.integers(0, 3) | st.integers(0, 2**32 - 1)] * 3), st.binary(max_size=12))
@example((0, 2**32 - 1, 2**32 - 1), b"")
@example((2, 0, 5), b"")
def test_any_header_is_read_rightly_or_refused(shape, content):
    try:
        images = idx(folder(GOOD | {IMAGES: encoded(shape, content)}))[0].tensors[0]
    except fedctl.SpecError:
        assert shape[0] != 2 or not content or math.prod(shape) != len(content)
    else:
        assert images.shape == (2, 1, *shape[1:])
        assert images.mul(255).round().flatten().tolist() == list(content) != []


@fuzz
@given(st.integers(0, 40), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_archive_is_read_rightly_or_refused(at, cut, junk):
    packed = gzip.compress(GOOD[LABELS], mtime=0)
    try:
        train, _ = idx(folder({IMAGES: GOOD[IMAGES], f"{LABELS}.gz": packed[:at] + junk + packed[at + cut :]}))
    except fedctl.SpecError as error:
        assert LABELS in str(error)
    else:
        assert train.tensors[1].tolist() == [7, 3]
