"""The part of a job that runs in workers."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedctl.components import Component
from fedctl.jobcode import JobCode
from fedctl.population import ClientNames
from fedctl.spec import EDITION


class DataSource(NamedTuple):
    """A loader, and what becomes of its examples.

    ``takes_share`` is for one client's source. It is true if that is the job's common data with other options, of
    which the client keeps its share, and None if only the loaded data can tell.
    """

    loader: Component
    partition: Component | None = None
    holdout: float = 0.0
    takes_share: bool | None = False


@dataclass
class Workload:
    """``own_data`` and ``own_trainers`` hold the overrides of ``clients.config``, by client name.

    ``evaluator`` scores the model when the trainer has no ``evaluate`` of its own.
    """

    code: JobCode
    name: str
    seed: int
    names: ClientNames
    config: dict[str, dict[str, Any]]
    model: Component | None
    weights: Path | None
    data: DataSource | None
    own_data: dict[str, DataSource]
    trainer: Component
    own_trainers: dict[str, Component]
    evaluator: Component | None
    filters: list[Component]
    needs_params: bool = False
    edition: int = EDITION


def derive_seed(seed: int, *purpose: object) -> int:
    """An independent 63-bit seed for one purpose. Stored runs depend on this exact rule to resume."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()) >> 1
