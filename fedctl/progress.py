"""What happens between rounds: evaluation, the history, stopping, checkpoints and memory cleaning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fedctl.capture import capture
from fedctl.checkpoint import Checkpointer
from fedctl.errors import check_non_negative_int
from fedctl.events import finite
from fedctl.goals import Goals
from fedctl.metrics import MetricsMean, plain
from fedctl.model import FLModel
from fedctl.params import begin_round
from fedctl.scoring import Scorer
from fedctl.tasks import Setup

if TYPE_CHECKING:
    from fedctl.plan import Plan
    from fedctl.rundir import RunDirectory
    from fedctl.session import Session


class GoalReached(BaseException):
    """Ends a workflow that has its own loop. Not an Exception, so that the workflow cannot swallow it."""


class Progress:
    def __init__(
        self, session: Session, plan: Plan, setup: Setup, directory: RunDirectory, check_cancelled: Callable[[], None]
    ) -> None:
        self._session, self._plan, self._directory, self._check_cancelled = session, plan, directory, check_cancelled
        self._confidential = plan.workflow.confidential
        self._scorer = Scorer(session, plan, setup)
        self.goals = Goals(plan.spec)
        self.checkpointer = Checkpointer(directory, plan.spec.checkpoint.every_seconds, plan.executor, session.events)
        self.done: list[int] = []  # the rounds finished in each of the workflow's loops over rounds()
        self.scored = False  # whether the history's last line holds the saved model's test metrics
        self._resumed_rng: tuple[int, dict[str, Any]] | None = None
        self.stopped = False
        self._loops = 0
        self._has_left_loop = False
        self._span: tuple[int, int] | None = None  # start_round and num_rounds, inside a loop
        self._saved: tuple[int, dict[str, Any]] | None = None  # round and metrics of a save not yet in the history

    @property
    def history_lines(self) -> int:
        return len(self._directory.history)

    def resume_at(self, done: list[int], scored: bool, rng: dict[str, Any], history_lines: int) -> None:
        self.done, self.scored, self._resumed_rng = done, scored, (len(done) - 1, rng)
        self._directory.truncate_history(history_lines)
        self.stopped = self.goals.is_met(self._directory.history[-1]["metrics"])

    def round_now(self) -> int:
        """The workflow's own number for this round if it keeps one, and otherwise a count."""
        number = vars(self._session.controller).get("current_round")
        return number if isinstance(number, int) else self.history_lines + (self._saved is not None)

    def stamp(self, model: FLModel) -> None:
        if self._span is not None:
            model.current_round, (model.start_round, model.total_rounds) = self.round_now(), self._span
        elif model.current_round is None:
            model.current_round = self.round_now()

    def note_save(self, model: FLModel) -> None:
        number = self._saved[0] if self._saved and self._span else self.round_now()
        metrics = {name: _single(value) for name, value in (model.metrics or {}).items()}
        self._saved = number, {**(self._saved[1] if self._saved else {}), **metrics}
        self.scored = False

    def catch_up(self) -> None:
        """Without ``rounds()``, a save ends a round. It is recorded here, once it is known not to be the last."""
        if self._has_left_loop:
            self._end_broken_round()
        elif self._saved is not None and not self._loops:
            self._end_round(self._saved[0], last=False)
            self.checkpointer.between_rounds(lambda: capture(self._session, None))
            if self.stopped:
                raise GoalReached

    def _end_broken_round(self) -> None:
        """Record the round in which the workflow saved a model and then broke out of its loop, if there is one."""
        self._has_left_loop = False
        if self._span is not None and self._saved is not None:
            self._span = None
            self.done[self._loops - 1] += 1
            self._end_round(self._saved[0], last=True)

    def rounds(self, count: int, start: int) -> Iterator[int]:
        check_non_negative_int("num_rounds", count)
        check_non_negative_int("start_round", start)
        controller, loop = self._session.controller, self._loops
        self._end_broken_round()
        self._loops, self._saved = loop + 1, self._saved if loop else None
        if loop == len(self.done):
            self.done.append(0)
        # Restored only now, so that the workflow's draws before its loop are the same as the first time.
        if self._resumed_rng is not None and self._resumed_rng[0] == loop:
            self._session.rng.bit_generator.state = self._resumed_rng[1]
        if self.done[loop]:
            controller.current_round = start + self.done[loop] - 1
        while self.done[loop] < count and not self.stopped and loop == len(self.done) - 1:
            self._check_cancelled()
            number = controller.current_round = start + self.done[loop]
            self._span = start, count
            begin_round()
            saves = self._session.shelf.saves
            try:
                yield number
            except GeneratorExit:
                self._has_left_loop = True  # no work here, where an error would be swallowed
                raise
            self._span = None
            self.done[loop] += 1
            self._end_round(number, last=self.done[loop] == count)
            # A workflow that saves only now and then has weights that a checkpoint in between would not hold.
            is_whole = self._session.shelf.saves > saves or (bool(controller.state) and not self._session.shelf.saved)
            if not is_whole:
                continue
            document = self._plan.document if controller.resumable else None
            self.checkpointer.between_rounds(
                lambda: capture(self._session, document),  # noqa: B023
                force=self.done[loop] == count or self.stopped,
            )

    def finish(self) -> None:
        """After the workflow: make sure that the history's last line describes the final model."""
        history = self._directory.history
        if self._saved is not None and (self._span is not None or not self._loops or not history):
            self._end_round(self._saved[0], last=True)
        elif history and (self._saved is not None or not self.scored):
            line = history[-1]
            metrics = {**line["metrics"], **self._score(line["round"]), **finite(self._saved[1] if self._saved else {})}
            if metrics != line["metrics"]:
                self._directory.truncate_history(len(history) - 1)
                self._record(line["round"], metrics)
        self._session.exchange.check_something_came()
        self.goals.check_reported()
        self._session.finish_clients()

    def record_interrupted(self) -> None:
        """Keep the line of a round that a workflow with its own loop had finished before it failed."""
        if self._saved is not None and not self._loops:
            self._record(self._saved[0], finite({**self._train_metrics(), **self._saved[1]}))

    def _train_metrics(self) -> dict[str, float]:
        return {} if self._confidential else self._session.means_of(self._session.exchange.train_metrics)

    def _end_round(self, number: int, last: bool) -> None:
        exchange, every = self._session.exchange, self._plan.spec.evaluate.every
        saved_metrics, self._saved = self._saved[1] if self._saved else {}, None
        metrics = finite({**self._train_metrics(), **saved_metrics})
        exchange.train_metrics, self.scored = MetricsMean(), False
        self.stopped = self.goals.is_met(metrics)
        if last or self.stopped or (every and (self.history_lines + 1) % every == 0):
            metrics |= self._score(number)
            self.stopped = self.goals.is_met(metrics)
        self._record(number, metrics)
        if self.scored and self._scorer.has_test_data and None in self._session.shelf.saved:
            self.goals.check_reported("test_")
        if (gc_rounds := self._plan.memory_gc_rounds) and (number + 1) % gc_rounds == 0:
            self._session.controller.cleanup_memory()

    def _record(self, number: int, metrics: dict[str, Any]) -> None:
        session = self._session
        now, elapsed = session.scheduler.now, round(session.events.elapsed, 6)
        self._directory.append_history({"round": number, "time": now, "elapsed": elapsed, "metrics": metrics})
        for name in (name for name, value in metrics.items() if value is None):
            session.warn_once(f"{name} has no finite value in round {number}, so the history has null for it", name)
        if self.goals.improves(number, metrics):
            session.shelf.best = session.shelf.saved.get(None)
        session.events.emit("round_ended", round=number, metrics=metrics)

    def _score(self, number: int) -> dict[str, Any]:
        model = self._session.shelf.saved.get(None)
        self.scored = True
        if model is None or model.params is None:
            return {}
        return dict(finite(self._scorer.score(model.params, number)))


def _single(value: Any) -> Any:
    """A tensor or array of one element as a number. A list that a workflow saves stays a list."""
    return plain(value) if hasattr(value, "tolist") else value
