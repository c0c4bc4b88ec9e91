"""The base class of workflows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from fedctl.aggregation import Aggregator
    from fedctl.model import FLModel
    from fedctl.population import Roster
    from fedctl.scheduler import InFlight
    from fedctl.session import Session


class ModelController(ABC):
    """Subclass it and write ``run``. The constructor's keyword parameters are the workflow's options.

    Set ``resumable = True`` if all that the workflow carries from round to round is its saved models and ``state``,
    and it sends its tasks inside ``rounds()``.
    """

    resumable = False
    needs_params = False
    """Make a reply to "train" that has examples but neither params nor extras its client's error."""
    confidential = False
    """Keep what single clients did out of the history, events and summary, as differential privacy needs."""
    task_names: Collection[str] = ("train", "evaluate")
    """The tasks that it sends. A real site refuses any other."""
    task_extras: Collection[str] = ()
    """The keys that its tasks have in ``extras``. A real site refuses a task with any other."""
    reply_extras: Collection[str] = ()
    """The keys that it wants in a reply's ``extras``. A real site lets no other leave."""
    current_round: int = 0
    _running: Session | None = None

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    @abstractmethod
    def run(self) -> None:
        """The workflow."""

    def check_reply(self, task_name: str, result: FLModel) -> None:  # noqa: B027
        """Raise ValueError for a reply that this workflow cannot use, which makes it that client's error."""

    @property
    def _session(self) -> Session:
        if self._running is None:
            raise RuntimeError("this is available only while the job runs, not in the workflow's constructor")
        return self._running

    @property
    def rng(self) -> np.random.Generator:
        """A seeded, checkpointed generator for the workflow's own choices."""
        return self._session.rng

    @property
    def now(self) -> float:
        """Seconds on the job clock."""
        return self._session.scheduler.now

    @property
    def run_directory(self) -> Path:
        """Where the run's files are. A resume does not roll back what a workflow writes there itself."""
        return self._session.path

    @property
    def clients(self) -> Roster:
        """The clients' names in order, each with its ``index``, ``config`` and ``num_samples``."""
        return self._session.scheduler.roster

    @property
    def in_flight(self) -> Sequence[InFlight]:
        """A live view of the tasks whose end is still to be seen, each with ``client``, ``round`` and ``sent``."""
        return self._session.exchange.outstanding

    def load_model(self, name: str | None = None) -> FLModel:
        """The model last saved, also before a resume, or else the initial one. A name gives a further model."""
        return self._session.load_model(name)

    def save_model(self, model: FLModel, name: str | None = None) -> None:
        """Publish the model to be evaluated, checkpointed and returned. Its metrics enter this round's history.

        A named model goes to ``models/`` instead. Without ``rounds()``, each unnamed save ends a round.
        """
        self._session.save_model(model, name)

    def sample_clients(self, num_clients: int | None = None, among: Sequence[str] | None = None) -> list[str]:
        """Up to that many idle, available clients. Asking for all gives them in order."""
        return self._session.sample_clients(num_clients, among)

    def send_model_and_wait(
        self,
        task_name: str = "train",
        data: FLModel | None = None,
        targets: Sequence[str] | None = None,
        min_responses: int | None = None,
        timeout: float | None = 0,
        aggregator: Aggregator | None = None,
    ) -> list[FLModel]:
        """The good results, in arrival order: all of them, the first ``min_responses``, or those within ``timeout``.

        With an ``aggregator``, each is folded in as it arrives and comes back without params.
        """
        return self._session.send_and_wait(task_name, data, targets, min_responses, timeout or 0, aggregator)

    def send_model(
        self,
        task_name: str = "train",
        data: FLModel | None = None,
        targets: Sequence[str] | None = None,
        min_responses: int | None = None,
        timeout: float | None = 0,
        callback: Callable[[FLModel], Any] | None = None,
    ) -> None:
        """Send without waiting. Use ``receive``, or a callback, which gets each good result during later waits."""
        self._session.send(task_name, data, targets, min_responses, timeout or 0, callback)

    @overload
    def receive(self, timeout: None = None) -> FLModel: ...
    @overload
    def receive(self, timeout: float) -> FLModel | None: ...
    @overload
    def receive(self, *, before: float) -> FLModel | None: ...
    def receive(self, timeout: float | None = None, *, before: float | None = None) -> FLModel | None:
        """The next task of ``send_model`` to end; a lost or skipped one has ``error`` set. None at the timeout.

        ``before`` is a deadline on the job clock instead. A task that ends at that very time is left for later.
        """
        return self._session.receive(timeout, before)

    def rounds(self, num_rounds: int, start_round: int = 0) -> Iterator[int]:
        """The round numbers. Between rounds it evaluates, records, checkpoints, checks ``stop`` and cleans memory."""
        return self._session.progress.rounds(num_rounds, start_round)

    def cleanup_memory(self) -> None:
        """Give unused memory back to the system, here and in the workers."""
        self._session.hooks.call("cleanup_memory")

    def debug(self, message: str) -> None:
        self._session.events.emit("log", level="debug", message=str(message))

    def info(self, message: str) -> None:
        self._session.events.emit("log", level="info", message=str(message))

    def warning(self, message: str) -> None:
        self._session.events.emit("log", level="warning", message=str(message))

    def error(self, message: str) -> None:
        """Only logs. To fail the job, raise."""
        self._session.events.emit("log", level="error", message=str(message))
