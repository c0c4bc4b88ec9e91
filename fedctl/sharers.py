"""Tells whether a client that overrides data options still takes its share of the common data, or has its own.

An option such as ``flip`` gives another version of the same rows, and one such as ``hospital`` gives other rows. A
loader does not say which is which, so the loaded examples are compared, and what stays in doubt is refused.
"""

from typing import NamedTuple

from fedctl.document import join
from fedctl.errors import Problem, SpecError
from fedctl.fingerprint import Likeness, likeness
from fedctl.loading import Datasets
from fedctl.participant import Shard
from fedctl.workload import DataSource, Workload

_SAY_WHICH = 'add "takes_share": true for its share of the job\'s rows, or false for all that it loads'


class Override(NamedTuple):
    """One client's data entry, and the training data that it gave."""

    client: int
    source: DataSource
    train: Datasets


def sharers_among(overrides: list[Override], common: Shard, workload: Workload) -> list[int]:
    """The clients that keep their share of ``common``. Raises SpecError where that cannot be told."""
    assert workload.data is not None
    shards = {each.client: each.train for each in overrides if isinstance(each.train, Shard)}
    sharers = [each.client for each in overrides if each.client in shards and each.source.takes_share]
    undecided = [each.client for each in overrides if each.client in shards and each.source.takes_share is None]

    def refusal(client: int, message: str) -> SpecError:
        return SpecError([Problem(join("clients.config", workload.names[client], "data"), message)])

    if workload.data.partition is None:  # to name one is to say that the data is shared out
        found = {client: likeness(common, shards[client]) for client in undecided}
        is_shared_anyway = bool(sharers) or len(workload.own_data) < len(workload.names)
        if not is_shared_anyway and _are_separate(list(found.values())):
            return []
        # Equal labels alone could also be those of generated data, so they count only beside a sure sharer.
        enough = (Likeness.EXAMPLES, Likeness.LABELS) if is_shared_anyway else (Likeness.EXAMPLES,)
        for client in undecided:
            if found[client] not in enough and len(shards[client]) == len(common):
                raise refusal(client, f"may be another version of the job's data, or data of its own: {_SAY_WHICH}")
    for client in sharers + undecided:
        if len(shards[client]) != len(common):
            sizes = f"gives {len(shards[client])} examples and the job's data {len(common)}, so it has no share of them"
            raise refusal(client, f'{sizes}: add "takes_share": false for all that it loads')
    return sharers + undecided


def _are_separate(found: list[Likeness]) -> bool:
    """Whether each client has data of its own. One of them may have the job's own options, and so its data."""
    unlike = found.count(Likeness.NOTHING)
    return unlike > 0 and unlike >= len(found) - 1
