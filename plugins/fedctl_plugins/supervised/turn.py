"""One client's turn, apart from the arithmetic: what the ordinary loop and the stacked step have in common."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedctl import Client, Component, FLModel, Params, Shard, store_local_tensors

from .batches import draw_batches, pass_sizes
from .objective import Objective
from .pooling import Mean, reporting
from .scaffold import Control
from .schedules import Schedule


@dataclass(frozen=True)
class Recipe:
    """The trainer's options, as they apply to a turn."""

    epochs: int
    steps: int | None
    batch_size: int
    shuffle: bool
    optimizer: Component
    objective: Objective
    schedule: Schedule | None
    clip_grad_norm: float | None
    proximal_mu: float

    @cached_property
    def optimizer_options(self) -> dict[str, Any]:
        """The given options over the optimiser's defaults."""
        parameters = inspect.signature(self.optimizer.target).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty} | self.optimizer.options

    @cached_property
    def has_usual_options(self) -> bool:
        """If not, only the real optimiser will do. It also says what is wrong with options that are invalid."""
        options = self.optimizer_options
        numbers = [options.get(name, 0) for name in ("lr", "weight_decay", "momentum", "eps")]
        return (
            all(isinstance(number, int | float) and number >= 0 for number in numbers)
            and all(0 <= beta < 1 for beta in options.get("betas", ()))
            and not any(options.get(name) for name in ("maximize", "amsgrad", "dampening", "differentiable"))
            and bool(options.get("momentum") or not options.get("nesterov"))
        )

    @property
    def is_usual_sgd(self) -> bool:
        return self.optimizer.target is torch.optim.SGD and self.has_usual_options

    @cached_property
    def update_rule(self) -> str:
        """Equal for recipes that turn gradients into the same updates."""
        return repr((sorted(self.optimizer_options.items()), self.clip_grad_norm, self.proximal_mu))


class Turn:
    def __init__(self, model: FLModel, client: Client, data: Shard, recipe: Recipe, least_batch: int = 1) -> None:
        self.model, self.client, self.data, self.recipe = model, client, data, recipe
        one_pass = pass_sizes(len(data), recipe.batch_size, least_batch)
        steps = recipe.steps or recipe.epochs * len(one_pass)
        self.batches = draw_batches(data.indices, one_pass, steps, client.seed if recipe.shuffle else None)
        self.lr_factor = 1.0
        if recipe.schedule is not None:
            end = None if model.total_rounds is None else (model.start_round or 0) + model.total_rounds
            self.lr_factor = recipe.schedule(model.current_round or 0, end)
        self.control = None
        if "control" in model.extras:
            if recipe.optimizer.target is not torch.optim.SGD:
                raise ValueError("SCAFFOLD's control variates need the sgd optimizer")
            self.control = Control(model.params, model.extras["control"], client.state)

    def build_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.recipe.optimizer.build(parameters)
        if self.recipe.schedule is not None:
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * self.lr_factor
        return optimizer

    def finish(self, params: Params, tensors: Mapping[str, Tensor], loss: Mean) -> FLModel:
        """The result. `tensors` holds the trained values of at least the local keys."""
        store_local_tensors(params, self.client, tensors)
        # The engine weighs clients by the size of their data, however many of their examples a turn visits.
        count = loss.weight * len(self.data) / sum(map(len, self.batches))
        result = reporting({"train_loss": Mean(loss.value, count)}, len(self.data))
        result.params = params
        if self.control is not None:
            options = self.recipe.optimizer_options
            result.extras["control_delta"] = self.control.update(params, len(self.batches), options, self.lr_factor)
        if not count:
            self.client.log("has no train_loss, since the loss ignores every label that it trained on", "warning")
        return result
