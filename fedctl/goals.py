"""What a job's metrics decide: when it stops, and which model is its best."""

from collections.abc import Mapping
from typing import Any

from fedctl.errors import JobError, suggestion
from fedctl.spec import BestSpec, JobSpec


class Goals:
    def __init__(self, spec: JobSpec) -> None:
        self._stop, best = spec.stop, spec.evaluate.best
        if isinstance(best, str):
            best = BestSpec(metric=best, mode="min" if "loss" in best or "error" in best else "max")
        elif best is None and spec.stop:
            best = BestSpec(metric=spec.stop.metric, mode="min" if spec.stop.at_least is None else "max")
        self._best = best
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
