from dataclasses import dataclass
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt
from pydantic_core import to_json

from fedctl import FLModel, JobError, MetricsMean, ModelController, Params, WeightedMean
from fedctl_plugins.replies import has_update, require_params

Scores = dict[str, FLModel]  # by the site that did the scoring


@dataclass(eq=False)
class CrossSite(ModelController):
    """Scores each site's model, and their mean, at every site. The table goes to `cross_site.json`.

    Args:
        num_rounds: Rounds of federated averaging over all sites. A site's model is the one it trains in the last.
        timeout: Give up on a site's training or scoring after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True
    check_reply = staticmethod(require_params)

    num_rounds: PositiveInt = 1
    timeout: NonNegativeFloat = 0

    def run(self) -> None:
        model = self.load_model()
        for number in self.rounds(self.num_rounds):
            mean, sites, is_last = WeightedMean(), self.sample_clients(), number == self.num_rounds - 1
            # Only the last round's models are kept; the others are folded in as they come.
            results = self.send_model_and_wait("train", model, sites, None, self.timeout, None if is_last else mean)
            trained = {str(result.client): result for result in results if is_last and has_update(result)}
            for site, result in trained.items():
                mean.add(result)
                self.save_model(FLModel(params=result.params), site)
            model.params = mean.result().params or model.params
            model.metrics = self._compare(trained, model.params) if is_last else None
            self.save_model(model)

    def _compare(self, models: dict[str, FLModel], combined: Params) -> dict[str, float]:
        if not models:
            raise JobError("no site returned a model to score: each failed, was lost or had no data")
        if absent := [site for site in self.clients.names if site not in models]:
            self.warning(f"no model came from {absent}")
        table = {site: self._scores(models[site].params) for site in self.clients.names if site in models}
        overall = self._scores(combined)
        document = to_json({"sites": table, "global": overall}, indent=2, inf_nan_mode="null", fallback=_cell)
        (self.run_directory / "cross_site.json").write_bytes(document + b"\n")
        means = {"own": MetricsMean(), "other": MetricsMean(), "global": MetricsMean()}
        for owner, scores in (*table.items(), (None, overall)):
            for site, score in scores.items():
                kind = "global" if owner is None else "own" if site == owner else "other"
                means[kind].add_result(score)
        for name, values in (entry for mean in means.values() for entry in mean.left_out.items()):
            self.warning(f"the means of {name} leave out {list(values)}, where it is not a finite number")
        return {f"{kind}_{name}": value for kind, mean in means.items() for name, value in mean.result().items()}

    def _scores(self, params: Params) -> Scores:
        replies = self.send_model_and_wait("evaluate", FLModel(params=params), timeout=self.timeout)
        results = {result.client: result for result in replies}
        if absent := [site for site in self.clients.names if site not in results]:
            self.warning(f"no score came from {absent}")
        return {
            site: result
            for site in self.clients.names
            if (result := results.get(site)) is not None and result.num_samples
        }


def _cell(score: FLModel) -> dict[str, Any]:
    return {"num_samples": score.num_samples, "metrics": score.metrics or {}}
