"""Scores the saved model between rounds, on the central test set or on the clients' own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedctl.errors import JobError
from fedctl.metrics import MetricsMean
from fedctl.model import FLModel
from fedctl.params import Params
from fedctl.personal import has_local_tensors
from fedctl.tasks import SCORE, Setup

if TYPE_CHECKING:
    from fedctl.plan import Plan
    from fedctl.session import Session


class Scorer:
    """Asks for a model's scores and pools them. With ``local_keys``, it is the clients' own models that are scored."""

    def __init__(self, session: Session, plan: Plan, setup: Setup) -> None:
        self._session = session
        self._skip_errors = plan.spec.clients.on_error == "skip"
        self._chunks = setup.test_chunks
        self._test_clients = [] if plan.workflow.confidential else setup.test_clients
        self._is_personal = has_local_tensors(setup.params) and plan.spec.edition > 1
        if self._is_personal and self._chunks and plan.workflow.confidential:
            self._chunks = []
            session.warn_once("there are no test scores: with local_keys they would reveal the clients' own layers")

    @property
    def has_test_data(self) -> bool:
        return bool(self._chunks or self._test_clients)

    def score(self, params: Params, number: int) -> dict[str, float]:
        """The ``test_`` metrics of round ``number``'s model."""
        scheduler = self._session.scheduler
        pooled = MetricsMean()
        if not self._chunks:
            model, away = FLModel(params=params, current_round=number), scheduler.executor.unreachable()
            for result in self._ask([(client, model) for client in self._test_clients if client not in away], number):
                pooled.add_result(result)
        elif self._is_personal and scheduler.states:
            sizes = scheduler.roster.num_samples
            # Only a client that has trained has a state, and so a model of its own.
            for result in self._on_the_test_set(params, number, sorted(scheduler.states)):
                pooled.add_result(result, 1 if sizes is None else int(sizes[scheduler.roster.index_of(result.client)]))
        else:
            [result] = self._on_the_test_set(params, number, [None])
            pooled.add_result(result)
        means = self._session.means_of(pooled)
        return {f"test_{name.removeprefix('test_')}": value for name, value in means.items()}

    def _on_the_test_set(self, params: Params, number: int, owners: list[int] | list[None]) -> list[FLModel]:
        """For each owner's model, its scores on the whole central test set. None owns the server's model."""
        models = [FLModel(params=params, current_round=number, meta={"rows": rows}) for rows in self._chunks]
        chunks: dict[str | None, list[FLModel]] = {}
        for result in self._ask([(owner, model) for owner in owners for model in models], number):
            chunks.setdefault(result.client, []).append(result)
        return [_joined(results) for results in chunks.values() if len(results) == len(models)]

    def _ask(self, requests: list[tuple[int | None, FLModel]], number: int) -> list[FLModel]:
        """The scores that came. A client that fails is left out with a warning, if the job skips errors."""
        session, results = self._session, []
        outcomes = session.scheduler.run_own(SCORE, requests, number, session.patience)
        for (client, _), outcome in zip(requests, outcomes, strict=True):
            name = None if client is None else session.scheduler.roster.names[client]
            session.exchange.log_notes(outcome, name)
            if outcome.result is not None:
                outcome.result.client = name
                results.append(outcome.result)
                continue
            message = f"evaluating round {number} on {name or 'the test set'} failed:\n{outcome.error}"
            if name is None or not (outcome.fault == "lost" or self._skip_errors):
                raise JobError(message)
            session.events.emit("log", level="warning", message=message, client=name)
        return results


def _joined(chunks: list[FLModel]) -> FLModel:
    """The scores of one pass over all the chunks. Unlike a client, a chunk that has no number spoils the whole."""
    mean = MetricsMean()
    for chunk in chunks:
        mean.add_result(chunk)
    spoiled = {name: value for name, values in mean.left_out.items() for value in values.values()}
    return FLModel(metrics=mean.result() | spoiled, client=chunks[0].client)
