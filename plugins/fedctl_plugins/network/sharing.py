"""Tells one dataset that every machine holds, and that is shared out as in a simulation, from each site's own."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fedctl import Client, Component, FLModel, Task, Workload
from fedctl_plugins.network.wire import digest_of

_SAMPLES = 32


def may_be_own(workload: Workload, site: str) -> bool:
    """Whether the job leaves it open: it gives this site no data of its own, and names no partition."""
    return workload.data is not None and workload.data.partition is None and site not in workload.own_data


def fingerprint_task() -> Task:
    return Task(-1, "fingerprint", 0, FLModel(), seed=0)


def fingerprint_of(first_client: Client) -> str | None:
    """None if the data cannot be read, which training then reports with its traceback."""
    with contextlib.suppress(Exception):
        if share := first_client.data:
            first_client.reseed()  # for random augmentation
            digest = hashlib.sha256(share.indices.tobytes())
            for position in np.linspace(0, len(share) - 1, _SAMPLES, dtype=int).tolist():
                digest.update(b"".join(_contents(share[position])))
            return digest.hexdigest()
    return None


def _contents(example: Any) -> Iterator[bytes]:
    if isinstance(example, Mapping | list | tuple):
        for part in example.values() if isinstance(example, Mapping) else example:
            yield from _contents(part)
    elif isinstance(example, torch.Tensor):
        yield digest_of([example.to_dense()]).encode()
    elif not (array := np.asarray(example)).dtype.hasobject:
        yield array.tobytes()


class _Fingerprinter:
    def fingerprint(self, model: FLModel, client: Client) -> FLModel:
        return FLModel(meta={"fingerprint": fingerprint_of(client)})


def able_to_fingerprint(workload: Workload) -> Workload:
    """For the server's worker, which holds the data and takes no other task of a client's."""
    return dataclasses.replace(workload, own_trainers={workload.names[0]: Component(_Fingerprinter)})
