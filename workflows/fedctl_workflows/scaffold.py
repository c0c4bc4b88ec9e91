from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from fedctl import ClientCount, FLModel, JobError, ModelController, Params, WeightedMean


@dataclass(eq=False)
class Scaffold(ModelController):
    """SCAFFOLD (Karimireddy et al. 2020): control variates correct each client's drift towards its own data.

    Args:
        num_clients: How many clients train in a round; by default, all.
        num_rounds: How many rounds to run.
        server_lr: The factor on the clients' mean change.
        timeout: End a round after this many seconds on the job clock; 0 is never.
    """

    resumable = True
    needs_params = True

    num_clients: ClientCount | None = None
    num_rounds: NonNegativeInt = 5
    server_lr: PositiveFloat = 1.0
    timeout: NonNegativeFloat = 0

    def run(self) -> None:
        model = self.load_model()
        control = self.state.setdefault("control", model.params.widened().zeros_like())
        for _ in self.rounds(self.num_rounds):
            mean = WeightedMean()
            task = FLModel(params=model.params, extras={"control": control})
            clients = self.sample_clients(self.num_clients)
            self.send_model(data=task, targets=clients, timeout=self.timeout)
            for _ in clients:
                result = self.receive()
                if result.error is None and result.num_samples:
                    mean.add(FLModel(params=result.params))  # every client counts the same
                    control.add_(_control_delta(result, control), 1 / len(self.clients))
            if (params := mean.result().params) is not None:
                model.params = model.params + (params - model.params) * self.server_lr
            else:
                self.warning("no client with data returned a model in this round, so the model is unchanged")
            self.save_model(model)


def _control_delta(result: FLModel, control: Params) -> Params:
    if "control_delta" not in result.extras:
        raise JobError(f"{result.client} sent no extras['control_delta']: scaffold needs a trainer that supports it")
    try:
        change = control.like(result.extras["control_delta"], take_fixed=False)
        if key := change.non_finite_key():
            raise ValueError(f"key {key!r} holds NaN or infinity")
    except (TypeError, ValueError) as error:
        raise JobError(f"{result.client} sent a bad extras['control_delta']: {error}") from None
    return change
