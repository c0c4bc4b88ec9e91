from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt

from fedctl import ClientCount, ModelController, Problem, SpecError
from fedctl_plugins.crdt import RoundAverage
from fedctl_plugins.replies import has_update, require_params


@dataclass(eq=False)
class FedCRDT(ModelController):
    """federer's semi-synchronous server: a moving average of round means, where a late upload revises its own round.

    Args:
        num_rounds: How many rounds to train.
        num_clients: The most idle clients to ask at the start of a round; by default, all.
        alpha: The weight of the newest round's mean.
        round_end_fraction: End a round once this fraction of those asked have replied.
        normalize: Weight a round's models by their share of its examples. If false, scale each by its examples over
            the mean of all clients, as federer does; on unequal data that shrinks or grows the model.
        max_age: Drop an upload that is more rounds old than this; by default, drop none.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)
    check_reply = staticmethod(require_params)

    num_rounds: NonNegativeInt = 100
    num_clients: ClientCount | None = None
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.25
    round_end_fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    normalize: bool = True
    max_age: NonNegativeInt | None = None

    def run(self) -> None:
        model = self.load_model()
        average = RoundAverage(self.state, model.params, self.alpha, None if self.normalize else self._mean_size())
        for number in self.rounds(self.num_rounds):
            average.begin_round()
            asked = replied = 0
            while not replied or replied / asked < self.round_end_fraction:
                if not asked:  # at the start, and again if all who were asked have failed
                    asked = len(clients := self.sample_clients(self.num_clients))
                    self.send_model(data=model, targets=clients)
                if has_update(result := self.receive()):
                    average.add(result.params, result.num_samples or 1, result.staleness)
                    replied += result.staleness == 0
                else:
                    asked -= result.staleness == 0
            awaited = {number - task.round for task in self.in_flight}
            average.close_all_but({age for age in awaited if self.max_age is None or age < self.max_age})
            model.params = average.view()
            self.save_model(model)

    def _mean_size(self) -> float:
        if (sizes := self.clients.num_samples) is None:
            raise SpecError([Problem("workflow.normalize", "false needs the clients' sizes, so the job needs data")])
        return float(sizes.mean())
