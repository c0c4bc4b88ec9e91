from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import NonNegativeFloat, NonNegativeInt

from fedctl import ClientCount, Component, Kind, ModelController, ParamsType, Plan, Problem, WeightedMean
from fedctl_plugins.aggregators import mean
from fedctl_plugins.replies import check_quorum, require_progress, require_quorum
from fedctl_plugins.server_optimizers import server_step


@dataclass(eq=False)
class FedAvg(ModelController):
    """Federated averaging (McMahan et al. 2017): each round's model is its clients' mean, weighted by their examples.

    Args:
        num_clients: How many clients train in a round; by default, all. With `privacy`, how many on average.
        num_rounds: How many rounds to run.
        min_responses: End a round once this many results are in, and fail if fewer come; by default, wait for all.
        timeout: End a round after this many seconds on the job clock; 0 is never.
        aggregation_weights: A further factor on some clients' weights in the mean, by name.
        aggregator: How a round's models are combined.
        server_optimizer: Steps along the round's change, in place of taking the combined model as it is.
        privacy: Client-level differential privacy.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)

    num_clients: ClientCount | None = None
    num_rounds: NonNegativeInt = 5
    min_responses: ClientCount | None = None
    timeout: NonNegativeFloat = 0
    aggregation_weights: dict[str, NonNegativeFloat] | None = None
    aggregator: Annotated[Component, Kind("aggregator")] = Component(mean)
    server_optimizer: Annotated[Component, Kind("server_optimizer")] | None = None
    privacy: Annotated[Component, Kind("privacy")] | None = None

    def __post_init__(self) -> None:
        check_quorum(self.min_responses, self.num_clients)
        self._optimizer: Any = self.server_optimizer and self.server_optimizer.build()
        self._privacy: Any = self.privacy and self.privacy.build()
        self.confidential = bool(self._privacy and self._privacy.is_private)

    def run(self) -> None:
        model = self.load_model()
        private = self._privacy and self._privacy.start(self, model.params, self.num_clients or len(self.clients))
        for number in self.rounds(self.num_rounds):
            clients = private.sample_clients() if private else self.sample_clients(self.num_clients)
            aggregator = private.aggregator(model.params) if private else self._new_aggregator()
            results = self.send_model_and_wait("train", model, clients, self.min_responses, self.timeout, aggregator)
            require_quorum(number, self.min_responses, clients, [result.client for result in results])
            require_progress(self, self.num_rounds, aggregator, results)
            combined = aggregator.result()
            if combined.params is None:
                self.warning("too few clients with data returned a model in this round, so the model is unchanged")
            elif combined.params_type == ParamsType.DIFF:
                model.params = server_step(model.params, combined.params, self.state, self._optimizer)
            elif self._optimizer and model.params:
                model.params = server_step(model.params, combined.params - model.params, self.state, self._optimizer)
            else:
                model.params = combined.params
            model.metrics = combined.metrics
            self.save_model(model)
        if private:
            private.settle(model)

    def _new_aggregator(self) -> Any:
        return WeightedMean(self.aggregation_weights) if self.aggregation_weights else self.aggregator.build()

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        if self.aggregation_weights and self.aggregator.target is not mean:
            yield Problem("workflow.aggregation_weights", "only the aggregator 'mean' takes them")
        if strangers := [name for name in self.aggregation_weights or () if name not in plan.workload.names]:
            yield Problem("workflow.aggregation_weights", f"there is no client {strangers[0]!r}")
        results = self.min_responses or self.num_clients or plan.spec.clients.count
        if results < (needed := getattr(self._new_aggregator(), "min_results", 1)):
            yield Problem("workflow.aggregator", f"needs {needed} models in a round, but a round has {results}")
        if self._privacy:
            yield from self._privacy.check_job(plan)
