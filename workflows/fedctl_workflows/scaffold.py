from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from fedctl import ClientCount, FLModel, ModelController, WeightedMean
from fedctl_plugins.replies import check_quorum, has_update, require_params, require_quorum
from fedctl_plugins.server_optimizers import server_step


@dataclass(eq=False)
class Scaffold(ModelController):
    """SCAFFOLD (Karimireddy et al. 2020): control variates correct each client's drift towards its own data.

    Args:
        num_clients: How many clients train in a round; by default, all.
        num_rounds: How many rounds to run.
        server_lr: The factor on the clients' mean change.
        min_responses: End a round once this many results are in, and fail if fewer come; by default, wait for all.
        timeout: End a round after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True
    task_names = ("train",)
    task_extras = ("control",)
    reply_extras = ("control_delta",)

    num_clients: ClientCount | None = None
    num_rounds: NonNegativeInt = 5
    server_lr: PositiveFloat = 1.0
    min_responses: ClientCount | None = None
    timeout: NonNegativeFloat = 0

    def __post_init__(self) -> None:
        check_quorum(self.min_responses, self.num_clients)

    def run(self) -> None:
        model = self.load_model()
        control = self.state.setdefault("control", model.params.widened().zeros_like())
        for number in self.rounds(self.num_rounds):
            mean, clients, replied = WeightedMean(), self.sample_clients(self.num_clients), []
            task = FLModel(params=model.params, extras={"control": control})
            self.send_model("train", task, clients, self.min_responses, self.timeout)
            while self.in_flight:
                if (result := self.receive()).error is None:
                    replied.append(result.client)
                if has_update(result):
                    mean.add(FLModel(params=result.params))  # every client counts the same
                    control.add_(control.like(result.extras["control_delta"], take_fixed=False), 1 / len(self.clients))
            require_quorum(number, self.min_responses, clients, replied)
            if (params := mean.result().params) is not None:
                model.params = server_step(model.params, (params.widened() - model.params) * self.server_lr, self.state)
            else:
                self.warning("no client with data returned a model in this round, so the model is unchanged")
            self.save_model(model)

    def check_reply(self, task_name: str, result: FLModel) -> None:
        require_params(task_name, result)
        if not result.num_samples:
            return
        if "control_delta" not in result.extras:
            raise ValueError("its reply has no extras['control_delta']: scaffold needs a trainer that supports it")
        try:
            result.params.like(result.extras["control_delta"], take_fixed=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"its extras['control_delta'] does not fit the model: {error}") from None
