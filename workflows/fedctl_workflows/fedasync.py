from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt

from fedctl import ClientCount, Component, Kind, ModelController
from fedctl_plugins.replies import has_update, require_params
from fedctl_plugins.staleness import Polynomial


@dataclass(eq=False)
class FedAsync(ModelController):
    """Asynchronous federated optimisation (Xie et al. 2019): each upload is mixed in at once, less so when stale.

    Args:
        num_rounds: How many uploads to mix in.
        concurrency: How many clients train at once; by default, all.
        alpha: The weight of a fresh upload.
        staleness: The factor on alpha for an upload that is some rounds old.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)
    check_reply = staticmethod(require_params)

    num_rounds: NonNegativeInt = 100
    concurrency: ClientCount | None = None
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.6
    staleness: Annotated[Component, Kind("staleness")] = Component(Polynomial)

    def run(self) -> None:
        model, discount = self.load_model(), self.staleness.build()
        mixed = self.state.get("model") or model.params.widened()  # half precision would round small steps away
        concurrency = self.concurrency or len(self.clients)
        for _ in self.rounds(self.num_rounds):
            while True:
                self.send_model(data=model, targets=self.sample_clients(concurrency - len(self.in_flight)))
                if has_update(result := self.receive()):
                    break
            mixed = self.state["model"] = mixed.lerp(result.params, self.alpha * discount(result.staleness))
            model.params = mixed.narrowed()
            self.save_model(model)
