import pytest
import torch

_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def needs_cuda(test):
    return _CUDA[0](_CUDA[1](test))


def on_cuda(*values):
    """A parameter of a test that needs CUDA."""
    return pytest.param(*values, marks=_CUDA)


on_each_device = pytest.mark.parametrize("device", ["cpu", on_cuda("cuda")])
