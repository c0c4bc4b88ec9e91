"""What the checks share: running a job with a deadline, and comparing two runs."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedctl.embedding.engine import Engine
from fedctl.embedding.job import Job
from fedctl.errors import JobError

_STOP_SECONDS = 10
SMALL_JOB = {
    "clients": {"count": 6, "reply_delay": [1.0, 1.3, 1.7, 2.3, 3.1, 4.3]},
    "model": {"type": "mlp", "sizes": [64, 16, 10]},
    "data": {"type": "digits", "partition": "dirichlet"},
    "trainer": {"type": "supervised", "steps": 2, "cohort": 1},
    "executor": {"type": "local", "workers": 0},
}


class CheckError(AssertionError):
    """A plugin failed the check named by ``check``."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check

    def __str__(self) -> str:
        return f"the check {self.check!r} failed: {self.args[1]}"


@dataclass
class Trace:
    """What a run left in its directory."""

    path: Path
    history: list[dict[str, Any]]

    def tensors(self) -> dict[str, Tensor]:
        files = [*self.path.glob("model.safetensors"), *sorted(self.path.glob("models/*.safetensors"))]
        return {f"{key!r} of {f.stem}": t for f in files for key, t in safetensors.torch.load_file(f).items()}

    def difference(self, other: "Trace", exact: bool = True, clock: bool = True) -> str | None:
        """Where two runs first disagree, if they do."""
        if len(self.history) != len(other.history):
            return f"one has {len(self.history)} rounds, and the other {len(other.history)}"
        for ours, theirs in zip(self.history, other.history, strict=True):
            lines = [{**line["metrics"], "the job clock": line["time"] if clock else 0} for line in (ours, theirs)]
            for key in sorted({*lines[0], *lines[1]}):
                if not _agree(values := [line.get(key) for line in lines], exact):
                    return f"in round {ours['round']}, {key} is {values[0]} in one and {values[1]} in the other"
        models = self.tensors(), other.tensors()
        for key in sorted({*models[0], *models[1]}):
            if not _agree([model.get(key) for model in models], exact):
                return f"the tensor {key} differs"
        return None


def _agree(pair: list[Any], exact: bool) -> bool:
    if exact and not any(isinstance(value, Tensor) for value in pair):
        return bool(pair[0] == pair[1])
    try:
        torch.testing.assert_close(*pair, rtol=0 if exact else 1e-3, atol=0 if exact else 1e-4)
    except (AssertionError, TypeError):
        return False
    return True


class Bench:
    """Runs a check's jobs, and turns a failure or a hang into a ``CheckError``."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self.engine, self.timeout = engine, timeout

    def run(self, check: str, spec: Mapping[str, Any], *plugins: object) -> Trace:
        return self.finish(check, self.engine.submit(spec, plugins=plugins))

    def finish(self, check: str, job: Job) -> Trace:
        try:
            return Trace(job.path, job.result(self.timeout).history)
        except TimeoutError:
            raise CheckError(check, f"the job did not end within {self.timeout:g} seconds") from None
        except JobError as error:
            raise CheckError(check, str(error)) from None


def run_checks(
    checks: Mapping[str, Callable[[Bench], bool]], skip: Sequence[str], timeout: float, plugins: Sequence[object]
) -> list[str]:
    """Returns the names of those that applied."""
    if unknown := set(skip) - set(checks):
        raise ValueError(f"cannot skip {sorted(unknown)}: the checks are {list(checks)}")
    with _scratch_engine(plugins) as engine:
        return [name for name, check in checks.items() if name not in skip and check(Bench(engine, timeout))]


@contextlib.contextmanager
def _scratch_engine(plugins: Sequence[object]) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        engine = Engine(root, plugins, max_jobs=1, trusted=True)
        try:
            yield engine
        finally:
            with contextlib.suppress(TimeoutError):  # a check has already reported the hang
                engine.close(timeout=_STOP_SECONDS)
