import gzip
import struct
from pathlib import Path

import pytest
import torch

import fedctl
from fedctl_plugins.data.digits import digits
from fedctl_plugins.data.idx import idx
from support import FASHION_MNIST, needs_fashion_mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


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
