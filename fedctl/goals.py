"""What a job's metrics decide: when it stops, and which model is its best."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fedctl.errors import JobError, Problem, suggestion
from fedctl.metrics import direction_of
from fedctl.spec import BestSpec, JobSpec


def _wanted_best(spec: JobSpec) -> BestSpec | None:
    """The metric that picks the best model, and its direction. None if there is none, or its direction is unknown."""
    best, stop = spec.evaluate.best, spec.stop
    if isinstance(best, BestSpec):
        return best
    if best is not None and spec.edition == 1:
        return BestSpec(metric=best, mode="min" if "loss" in best or "error" in best else "max")
    if best is not None and (mode := direction_of(best)):
        return BestSpec(metric=best, mode=mode)
    if stop is not None and best in (None, stop.metric):
        return BestSpec(metric=stop.metric, mode="min" if stop.at_least is None else "max")
    return None


def goal_problems(spec: JobSpec) -> Iterator[Problem]:
    """What is wrong with a job's ``evaluate.best``."""
    if spec.evaluate.best is not None and _wanted_best(spec) is None:
        example = json.dumps({"metric": spec.evaluate.best, "mode": "min"})
        yield Problem("evaluate.best", f'the name does not say which way is better; write {example}, or "max"')


class Goals:
    """Follows a job's ``stop`` and ``evaluate.best`` from round to round."""

    def __init__(self, spec: JobSpec) -> None:
        self._stop = spec.stop
        self._best = _wanted_best(spec)
        self.best: dict[str, Any] | None = None  # its round, metric and value
        self.seen: set[str] = set()

    def is_met(self, metrics: Mapping[str, Any]) -> bool:
        if self._stop is None or not isinstance(value := metrics.get(self._stop.metric), int | float):
            return False
        at_least, at_most = self._stop.at_least, self._stop.at_most
        return (at_least is not None and value >= at_least) or (at_most is not None and value <= at_most)

    def improves(self, round_: int, metrics: Mapping[str, Any]) -> bool:
        """Take in a round's metrics, and say whether its model is the best so far."""
        self.seen.update(metrics)
        if self._best is None or not isinstance(value := metrics.get(self._best.metric), int | float):
            return False
        sign = 1 if self._best.mode == "max" else -1
        if self.best and self.best["metric"] == self._best.metric and sign * value <= sign * self.best["value"]:
            return False
        self.best = {"round": round_, "metric": self._best.metric, "value": value}
        return True

    def check_reported(self, prefix: str = "") -> None:
        """Fail if a wanted metric that starts with ``prefix`` has never been reported."""
        for path, goal in (("stop.metric", self._stop), ("evaluate.best", self._best)):
            if goal and goal.metric.startswith(prefix) and goal.metric not in self.seen:
                raise JobError(f"{path}: nobody reports {goal.metric!r}{suggestion(goal.metric, self.seen)}")
