"""What passes between the scheduler and an executor."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedctl.model import FLModel
from fedctl.params import Params

# The engine's own tasks: build the model named in meta["name"], and score the model on test data.
BUILD_MODEL = "<build model>"
SCORE = "<score>"
FINISH = "<finish>"  # tells a resident trainer that the job is complete


@dataclass(slots=True)
class Task:
    """One client's turn. With no ``client``, it is the engine's own and runs on the server's side.

    ``state`` is the client's state as an earlier outcome left it; to the engine it is opaque.
    ``delay`` is the reply delay, for wall-clock executors that simulate one.
    """

    id: int
    name: str
    client: int | None
    model: FLModel
    seed: int
    state: bytes | None = None
    delay: float = 0.0


@dataclass(slots=True)
class Outcome:
    """How a task ended: with a checked, ``FULL`` result, or with an ``error``.

    A "lost" task is nobody's fault, a "failed" one is the client's, and a "fatal" one fails the job regardless of
    ``on_error``. ``state`` is None when unchanged. ``nbytes`` is the size of the update as it travelled.
    ``error_type`` names the class of a trainer's exception, which is all that a real site tells of it.
    """

    task: int
    result: FLModel | None = None
    state: bytes | None = None
    nbytes: int = 0
    error: str | None = None
    error_type: str | None = None
    fault: Literal["lost", "failed", "fatal"] = "failed"
    notes: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Setup:
    """What an executor learned by building the model, the data and the trainer.

    ``test_chunks`` are the row ranges in which to score the central test set. ``test_clients`` are the clients to ask
    instead, when there is none. ``resolved`` holds each ``auto`` choice, by its path in the job.
    ``label_counts`` gives the first clients' examples of each class, where that is cheap to know.
    ``resident`` means that a trainer keeps live objects for each client: see ``Backlog.take``.
    ``data_fingerprint`` changes when the loaded data does, so that a resume can tell.
    """

    params: Params
    num_samples: NDArray[np.int64] | None = None
    test_chunks: list[tuple[int, int]] = field(default_factory=list)
    test_clients: list[int] = field(default_factory=list)
    label_counts: dict[str, list[int]] = field(default_factory=dict)
    cohort_size: int = 1
    resident: bool = False
    data_fingerprint: str | None = None
    resolved: dict[str, Any] = field(default_factory=dict)
    notes: list[tuple[str, str]] = field(default_factory=list)
