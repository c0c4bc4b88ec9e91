from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from pydantic_core import to_json

from fedctl import FLModel, JobError, MetricsMean, ModelController, Params, Plan, Problem, WeightedMean

Scores = dict[str, dict[str, Any]]  # by the site that did the scoring
_MAX_NAME_BYTES = 64


@dataclass(eq=False)
class CrossSite(ModelController):
    """Scores each site's model, and their mean, at every site. The table goes to `cross_site.json`.

    Args:
        num_rounds: Rounds of federated averaging over all sites. A site's model is the one it trains in the last.
        timeout: Give up on a site's training or scoring after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True

    num_rounds: PositiveInt = 1
    timeout: NonNegativeFloat = 0

    def run(self) -> None:
        model = self.load_model()
        for number in self.rounds(self.num_rounds):
            mean, is_last = WeightedMean(), number == self.num_rounds - 1
            results = self.send_model_and_wait(data=model, timeout=self.timeout, aggregator=None if is_last else mean)
            trained = {str(r.client): r for r in results if r.params is not None and r.num_samples}
            for site, result in trained.items():
                mean.add(result)
                self.save_model(FLModel(params=result.params), site)
            model.params, model.metrics = mean.result().params or model.params, None
            if is_last:
                model.metrics = self._compare({site: r.params for site, r in trained.items()}, model.params)
            self.save_model(model)

    def _compare(self, models: dict[str, Params], combined: Params) -> dict[str, float]:
        if not models:
            raise JobError("no site returned a model to score: each failed, was lost or had no data")
        if absent := [site for site in self.clients.names if site not in models]:
            self.warning(f"no model came from {absent}")
        table = {site: self._scores(models[site]) for site in self.clients.names if site in models}
        overall = self._scores(combined)
        document = to_json({"sites": table, "global": overall}, indent=2, inf_nan_mode="null")
        (self.run_directory / "cross_site.json").write_bytes(document + b"\n")
        means = {"own": MetricsMean(), "other": MetricsMean(), "global": MetricsMean()}
        for owner, scores in (*table.items(), (None, overall)):
            for site, score in scores.items():
                kind = "global" if owner is None else "own" if site == owner else "other"
                means[kind].add(score["metrics"], score["num_samples"])
        return {f"{kind}_{name}": value for kind, mean in means.items() for name, value in mean.result().items()}

    def _scores(self, params: Params) -> Scores:
        replies = self.send_model_and_wait("evaluate", FLModel(params=params), timeout=self.timeout)
        results = {result.client: result for result in replies}
        if absent := [site for site in self.clients.names if site not in results]:
            self.warning(f"no score came from {absent}")
        return {
            site: {"num_samples": result.num_samples, "metrics": result.metrics or {}}
            for site in self.clients.names
            if (result := results.get(site)) is not None and result.num_samples
        }

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        for name in plan.spec.clients.names or ():
            if len(name.encode()) > _MAX_NAME_BYTES:
                yield Problem("clients.names", f"{name!r} will name a model's file, so keep it to 64 bytes")
