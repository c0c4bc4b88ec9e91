"""Datasets, and ways to share one out among clients."""

from fedctl import Registry, hookimpl
from fedctl_plugins.data import digits, idx, partitions


@hookimpl
def register(registry: Registry) -> None:
    registry.add("data", "digits", digits.digits)
    registry.add("data", "idx", idx.idx)
    registry.add("data", "table", "fedctl_plugins.data.table:table")
    registry.add("data", "arrays", "fedctl_plugins.data.arrays:arrays")
    registry.add("partition", "iid", partitions.Iid)
    registry.add("partition", "dirichlet", partitions.Dirichlet)
    registry.add("partition", "shards", partitions.Shards)
    registry.add("partition", "quantity", partitions.Quantity)
