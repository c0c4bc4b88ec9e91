"""What a checkpoint of format 1 holds. Later releases must go on reading exactly this, so a new key needs a default."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError, model_validator

from fedctl.document import join
from fedctl.errors import JobError, SpecError
from fedctl.exchange import Tally

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Seed = Annotated[int, Field(ge=0, lt=2**64)]
_Model = dict[str, Any]  # from FLModel.to_value
_Member = tuple[int, str, NonNegativeInt, _Seed, Any, Any]


class _Record(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)


class StoredTask(_Record):
    id: _Count
    task_name: str
    client: str
    index: _Count
    round: int
    sent: FiniteFloat
    due: Annotated[float, Field(ge=0)]
    delay: FiniteFloat
    seed: _Seed
    batch: _Count
    lost: str | None


class _Best(_Record):
    round: int
    metric: str
    value: int | float


class Head(_Record):
    """What is needed to choose a checkpoint, before any worker starts."""

    spec: dict[str, Any]
    history_lines: Annotated[int, Field(ge=1)]
    done: Annotated[list[_Count], Field(min_length=1)]
    data_fingerprint: str | None = None


class Contents(Head):
    layout: list[Any]
    saved: list[tuple[str | None, _Model]]
    for_disk: set[str | None]
    best_model: _Model | None
    best: _Best | None
    seen: set[Any]
    state: Any
    rng: dict[str, Any]
    scored: bool
    wall_clock: bool
    now: FiniteFloat
    elapsed: Annotated[float, Field(ge=0, le=1e12)]
    conditions: dict[str, Any]
    next_id: _Count
    tasks: list[tuple[StoredTask, _Count]]
    task_models: list[_Model]
    task_counts: torch.Tensor
    cohorts: list[list[_Member]]
    lanes: Annotated[int, Field(ge=1, le=2**20)]
    needed: dict[int, int]
    unread: list[tuple[StoredTask, _Model]]
    tally: Tally

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        """Where it did not, the resumed job could wait for ever, or fail once it had replaced files."""
        tasks = {task.id: task for task, _ in self.tasks}
        started = [member[0] for members in self.cohorts for member in members if member[0] in tasks]
        if len(tasks) < len(self.tasks) or max(tasks, default=-1) >= self.next_id or len(set(started)) < len(started):
            raise ValueError("two tasks would have one id")
        if not self.wall_clock and any(task.due == math.inf for task in tasks.values()):
            raise ValueError("a task is never due")
        if not self.for_disk <= {name for name, _ in self.saved}:
            raise ValueError("for_disk names a model that was not saved")
        if not isinstance(dict(self.saved).get(None, {}).get("metrics") or {}, dict):
            raise ValueError("the saved model's metrics are not a dict")
        if self.task_counts.dtype != torch.int64 or self.task_counts.dim() != 2:
            raise ValueError("task_counts is not a table of integers")
        np.random.default_rng(0).bit_generator.state = self.rng
        return self


@contextlib.contextmanager
def refused_if_invalid(path: Path) -> Iterator[None]:
    """For a file whose checksums are right, so that no crash made it what it is, and no older one should stand in."""
    try:
        yield
    except (SpecError, JobError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError):
            [first, *_] = error.errors(include_input=False)
            reason = f"{join('', *first['loc'])}: {first['msg']}".removeprefix(": ")
        raise SpecError(
            f"{path} is not a valid checkpoint ({reason[:200]}); move it away to go back further"
        ) from error
