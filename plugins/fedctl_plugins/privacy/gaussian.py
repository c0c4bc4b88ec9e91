"""DP-FedAvg (McMahan et al. 2018): its options, and the jobs for which its guarantee would be void."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat

from fedctl import ModelController, Params, Plan, Problem, Role, SpecError, hooks_of, missing_extra
from fedctl_plugins.privacy.accounting import Ledger
from fedctl_plugins.privacy.mechanism import Mechanism

_VOIDING_OPTIONS = {
    "min_responses": "whether a result counts would depend on the other clients",
    "aggregation_weights": "the noise hides a client only if all have the same weight",
}


@dataclass
class Gaussian:
    """Hides each client's whole contribution: Poisson sampling, clipped changes, and Gaussian noise on their sum.

    Args:
        clip_norm: The largest Euclidean norm of one client's change.
        noise_multiplier: The noise's standard deviation, as a multiple of `clip_norm`.
        delta: The delta at which epsilon is reported. It must be below one over the number of clients.
        seed: Makes a simulation repeatable, and so not private. By default, the system's entropy is used.
    """

    clip_norm: PositiveFloat = 1.0
    noise_multiplier: PositiveFloat = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    seed: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if find_spec("dp_accounting") is None:
            raise missing_extra("privacy")

    @property
    def is_private(self) -> bool:
        return self.seed is None

    def check_job(self, plan: Plan) -> Iterator[Problem]:
        for path, reason in self._conflicts(plan):
            yield Problem(path, f"cannot be used with workflow.privacy: {reason}")
        if self.delta * (count := plan.spec.clients.count) >= 1:
            yield Problem("workflow.privacy.delta", f"must be below 1 / {count}, or it allows a client to be exposed")

    def _conflicts(self, plan: Plan) -> Iterator[tuple[str, str]]:
        workflow, clients = plan.document["workflow"], plan.document["clients"]
        yield from ((f"workflow.{name}", reason) for name, reason in _VOIDING_OPTIONS.items() if workflow[name])
        if workflow["aggregator"]["type"] != "mean":
            yield "workflow.aggregator", "the noise is sized for a sum of clipped changes"
        if clients["sampler"]["type"] != "uniform":
            yield "clients.sampler", "the accountant needs each client to be drawn independently"
        if any("sample_clients" in hooks_of(plugin) for plugin in plan.plugins):
            yield "plugins", "a sample_clients hook cannot take part in Poisson sampling"
        if not self.is_private:
            if plan.executor.wall_clock:
                yield "workflow.privacy.seed", "whoever knows a seed can remove the noise, so it is for simulations"
            return
        for name in ("reply_delay", "dropout", "offline"):
            if clients[name] and plan.executor.simulates_clients:
                yield f"clients.{name}", "it would betray who was sampled; to simulate it, set workflow.privacy.seed"
        if (plan.document["data"] or {}).get("holdout"):
            yield "data.holdout", "scores on the clients' own data carry no noise"
        for path, goal in {"stop.metric": plan.spec.stop, "evaluate.best": plan.spec.evaluate.best}.items():
            if getattr(goal, "metric", goal) == "train_loss":
                yield path, "the clients' training loss carries no noise, and is not recorded"

    def start(self, workflow: ModelController, params: Params, expected_clients: int) -> Mechanism:
        """The mechanism for one run, or for the rest of one."""
        for name, slot in params.layout.slots.items():
            if slot.role is Role.BUFFER and name.endswith("running_mean"):
                message = (
                    f"{name!r} is a statistic of the clients' data, which workflow.privacy cannot release; "
                    "use GroupNorm or LayerNorm, or keep such layers at the clients with trainer.local_keys"
                )
                raise SpecError([Problem("model", message)])
        if not self.is_private:
            workflow.warning("this run is not private: its sampling and noise come from workflow.privacy.seed")
        rate = expected_clients / len(workflow.clients)
        path = workflow.run_directory / "privacy.jsonl" if self.is_private else None
        ledger = Ledger(path, workflow.state, rate, self.noise_multiplier)
        return Mechanism(workflow, ledger, expected_clients, self.clip_norm, self.delta, self.seed)
