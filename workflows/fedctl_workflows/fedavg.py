from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt

from fedctl import ClientCount, JobError, ModelController, WeightedMean


@dataclass(eq=False)
class FedAvg(ModelController):
    """Federated averaging (McMahan et al. 2017): each round's model is its clients' mean, weighted by their examples.

    Args:
        num_clients: How many clients train in a round; by default, all.
        num_rounds: How many rounds to run.
        min_responses: End a round once this many results are in, and fail if fewer come; by default, wait for all.
        timeout: End a round after this many seconds on the job clock; 0 is never.
        aggregation_weights: A further factor on some clients' weights, by name.
    """

    resumable = True

    num_clients: ClientCount | None = None
    num_rounds: NonNegativeInt = 5
    min_responses: ClientCount | None = None
    timeout: NonNegativeFloat = 0
    aggregation_weights: dict[str, NonNegativeFloat] | None = None

    def __post_init__(self) -> None:
        if self.min_responses and self.num_clients and self.min_responses > self.num_clients:
            raise ValueError(f"min_responses is {self.min_responses}, but a round has {self.num_clients} clients")

    def run(self) -> None:
        model = self.load_model()
        for number in self.rounds(self.num_rounds):
            mean = WeightedMean(self.aggregation_weights)
            clients = self.sample_clients(self.num_clients)
            results = self.send_model_and_wait("train", model, clients, self.min_responses, self.timeout, mean)
            if len(results) < (self.min_responses or 0):
                missing = sorted(set(clients) - {result.client for result in results})
                raise JobError(f"round {number} fell short of {self.min_responses} results; none came from {missing}")
            if (params := mean.result().params) is not None:
                model.params = params
            else:
                self.warning("no client with data returned a model in this round, so the model is unchanged")
            self.save_model(model)
