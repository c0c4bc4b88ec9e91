import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedctl
from fedctl_plugins.data.partitions import Dirichlet, Iid, Quantity, Shards
from support import digits_job, events

LABELS = np.arange(20000) % 10


def counts(partition, clients=10, labels=LABELS, seed=0):
    """Examples by client and class."""
    examples = fedctl.Examples(TensorDataset(torch.zeros(len(labels)), torch.tensor(labels)))
    owners = partition(examples, clients, np.random.default_rng(seed))
    return np.bincount(owners * 10 + labels, minlength=clients * 10).reshape(clients, 10)


@pytest.mark.parametrize("partition", [Iid(), Dirichlet(), Shards(), Quantity()], ids=repr)
def test_every_example_has_one_owner_chosen_by_the_seed(partition):
    assert counts(partition).sum(0).tolist() == [2000] * 10
    assert (counts(partition) == counts(partition)).all()
    assert (counts(partition) != counts(partition, seed=1)).any()


def test_iid_shares_are_equal():
    assert set(counts(Iid(), 7).sum(1)) == {2857, 2858}


def test_a_smaller_alpha_concentrates_each_class():
    assert counts(Dirichlet(0.01)).max(0).mean() > 1600
    assert counts(Dirichlet(1000)).max(0).mean() < 260


def test_shards_give_a_client_few_classes():
    table = counts(Shards(2))
    assert set(table.sum(1)) == {2000}
    assert (table > 0).sum(1).max() == 2


def test_quantity_skews_sizes_and_not_classes():
    table = counts(Quantity(0.3, min_size=500))
    sizes = table.sum(1)
    assert sizes.min() >= 500 and sizes.max() > 5 * sizes.min()
    assert np.abs(table / sizes[:, None] - 0.1).max() < 0.05
    assert counts(Quantity(0.001), 100).sum(1).min() == 1


@pytest.mark.parametrize("partition", [Shards(), Quantity()], ids=repr)
def test_too_few_examples_are_refused(partition):
    with pytest.raises(fedctl.SpecError, match=r"data\.partition"):
        counts(partition, labels=LABELS[:5])


def test_a_job_can_name_quantity():
    result = fedctl.run(digits_job(data={"type": "digits", "partition": "quantity"}))
    sizes = [sum(own) for own in events(result.path, "data_partitioned")[0]["label_counts"].values()]
    assert sum(sizes) == 1437 and max(sizes) > 2 * min(sizes)
