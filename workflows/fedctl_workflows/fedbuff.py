from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedctl import ClientCount, Component, DiscountedMean, FLModel, Kind, ModelController
from fedctl_plugins.replies import require_params
from fedctl_plugins.server_optimizers import server_step


@dataclass(eq=False)
class FedBuff(ModelController):
    """Buffered asynchronous training (Nguyen et al. 2022), with the variants of FederatedScope (Xie et al. 2023).

    Args:
        num_rounds: How many times to aggregate.
        concurrency: How many clients train at once; by default, all.
        min_received_num: Aggregate once this many updates are buffered.
        time_budget: Aggregate every this many seconds on the job clock instead, unless the buffer is empty.
        staleness_toleration: Drop an update that is more rounds old than this; by default, drop none.
        staleness_discount_factor: An update is scaled by `(1 + staleness)` to the power of minus this.
        ignore_weight: Weight the updates equally, not by their examples.
        broadcast_manner: Replace a client as soon as it replies, or only once the round ends.
        overselection: Under `after_aggregating`, start `concurrency` clients in each round, however many are busy.
        server_lr: A factor on the aggregated update.
        server_optimizer: Applies the aggregated update, which is otherwise added to the model.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)
    check_reply = staticmethod(require_params)

    num_rounds: NonNegativeInt = 100
    concurrency: ClientCount | None = None
    min_received_num: PositiveInt = 2
    time_budget: NonNegativeFloat | None = None
    staleness_toleration: NonNegativeInt | None = None
    staleness_discount_factor: NonNegativeFloat = 1.0
    ignore_weight: bool = False
    broadcast_manner: Literal["after_receiving", "after_aggregating"] = "after_receiving"
    overselection: bool = False
    server_lr: PositiveFloat = 1.0
    server_optimizer: Annotated[Component | None, Kind("server_optimizer")] = None

    def run(self) -> None:
        model, optimizer = self.load_model(), self.server_optimizer and self.server_optimizer.build()
        fill = self._fill_until_time_up if self.time_budget else self._fill_to_goal
        for _ in self.rounds(self.num_rounds):
            busy = self.concurrency or len(self.clients)
            if self.overselection and self.broadcast_manner == "after_aggregating":
                busy = min(busy + len(self.in_flight), len(self.clients))
            buffer = DiscountedMean(self.staleness_discount_factor, self.ignore_weight, self.staleness_toleration)
            fill(buffer, model, busy)
            model.params = server_step(model.params, buffer.result().params.mul_(self.server_lr), self.state, optimizer)
            self.save_model(model)

    def _fill_to_goal(self, buffer: DiscountedMean, model: FLModel, busy: int) -> None:
        self._top_up(model, busy)
        buffer.add(self.receive())
        while (missing := self.min_received_num - buffer.count) > 0:
            if self.broadcast_manner == "after_receiving" or len(self.in_flight) < missing:
                self._top_up(model, busy)
            buffer.add(self.receive())

    def _fill_until_time_up(self, buffer: DiscountedMean, model: FLModel, busy: int) -> None:
        start, budget = self.now, self.time_budget or 0
        while not buffer.count:
            sent_at = self._top_up(model, busy)
            # The wait doubles while nothing comes, so a budget far below the delays costs no time.
            result = self.receive(max(budget, self.now - start)) if self.in_flight else self.receive()
            deadline = start + budget * ((self.now - start) // budget + 1)
            while result is not None:
                buffer.add(result)
                # Replacing a reply that took no time would keep the clock from ever reaching the deadline.
                if self.broadcast_manner == "after_receiving" and sent_at.get(result.client) != self.now:
                    sent_at |= self._top_up(model, busy)
                result = self.receive(before=deadline)

    def _top_up(self, model: FLModel, busy: int) -> dict[str | None, float]:
        clients = self.sample_clients(max(0, busy - len(self.in_flight)))
        self.send_model(data=model, targets=clients)
        return dict.fromkeys(clients, self.now)
