from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

from fedctl import FLModel, ModelController, WeightedMean


@dataclass(eq=False)
class TwoLevel(ModelController):
    """Hierarchical FedAvg: each group averages among its own clients several times, and then the groups are averaged.

    A client's group is the `group` of its entry in `clients.config`. Those with none form one group.

    Args:
        num_rounds: How many times the groups are averaged.
        group_rounds: How many times a group averages its clients in each round.
    """

    resumable = True

    num_rounds: NonNegativeInt = 5
    group_rounds: PositiveInt = 2

    def run(self) -> None:
        model, groups = self.load_model(), {}
        for client in self.clients:
            groups.setdefault(client.config.get("group"), []).append(client)
        for _ in self.rounds(self.num_rounds):
            overall = WeightedMean()
            for members in groups.values():
                local = FLModel(params=model.params, num_samples=0)  # it counts for nothing until a member answers
                for _ in range(self.group_rounds):
                    mean = WeightedMean()
                    self.send_model_and_wait(data=local, targets=self.sample_clients(among=members), aggregator=mean)
                    if (average := mean.result()).params is not None:
                        local = average
                overall.add(local)
            if (params := overall.result().params) is not None:
                model.params = params
            self.save_model(model)
