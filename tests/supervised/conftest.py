import pytest
import torch

from fedctl_plugins.supervised.stacking import onednn, patches


@pytest.fixture(autouse=True)
def seeded_single_thread():
    """As in a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def as_if_large(monkeypatch):
    """Give small test models the kernels that large ones get."""
    monkeypatch.setattr(patches, "_MOST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(onednn, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(onednn, "_LEAST_DEPTH", 0)
