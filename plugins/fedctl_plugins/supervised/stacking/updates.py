"""Turns a stacked step's gradients into updates, exactly as each member's own optimiser would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..turn import Recipe, Turn
from .codegen import Step
from .workspace import Workspace

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_UNSUPPORTED = (torch.optim.LBFGS, torch.optim.SparseAdam)


def is_stackable(recipe: Recipe) -> bool:
    """PyTorch's own optimisers need nothing but the gradients. Another might draw random numbers or run the model."""
    target = recipe.optimizer.target
    return getattr(target, "__module__", "").startswith("torch.optim") and target not in _UNSUPPORTED


def extra_copies(recipe: Recipe) -> int:
    """How many tensors the size of the weights an update works on, beside the weights."""
    moments = _moments(recipe)
    return (_sink(recipe) == "gradients") + (2 if moments is None else len(moments)) + bool(recipe.proximal_mu)


def is_plain_sgd(recipe: Recipe) -> bool:
    """Whether a step adds nothing to the weights but their scaled gradient."""
    return _sink(recipe) == "weights" and not recipe.proximal_mu and not recipe.optimizer_options["weight_decay"]


def update_key(turn: Turn) -> tuple[str, float, bool]:
    """Members with equal keys can share an `Update`."""
    return turn.recipe.update_rule, turn.lr_factor, turn.control is not None


class Update:
    """The update of the members in rows `start` to `stop`, for one turn. `sink` is what their steps accumulate in."""

    def __init__(self, space: Workspace, turns: Sequence[Turn], start: int, names: Sequence[str]) -> None:
        stop = start + len(turns)
        self._space, self._recipe = space, turns[0].recipe
        self._options = options = self._recipe.optimizer_options
        self._lr = options["lr"] * turns[0].lr_factor
        self._corrects = turns[0].control is not None
        self._optimizers: dict[int, torch.optim.Optimizer] = {}
        self._moments = _moments(self._recipe)
        self.sink = _sink(self._recipe)

        if self._recipe.proximal_mu:
            torch._foreach_copy_(space.rows("anchors", start, stop), space.rows("weights", start, stop))
        for purpose in self._moments or ():
            torch._foreach_zero_(space.rows(purpose, start, stop))
        for row, turn in enumerate(turns, start):
            if turn.control is not None:
                for name, tensor in zip(names, space.rows("corrections", row, row + 1), strict=True):
                    tensor[0] = turn.control.correction.get(name, 0)
            if self._moments is None:
                parameters = [weight[0].detach() for weight in space.rows("weights", row, row + 1)]
                for parameter, gradient in zip(parameters, space.rows("gradients", row, row + 1), strict=True):
                    parameter.grad = gradient[0]
                self._optimizers[row] = turn.build_optimizer(parameters)

    def apply(self, step: Step, start: int, stop: int, number: int) -> Tensor:
        """Take step `number` (from 0) for some of the members, and return their losses."""
        space, mu = self._space, self._recipe.proximal_mu
        sinks = space.rows(self.sink, start, stop)
        weights = space.rows("weights", start, stop)
        decay = mu if self.sink == "gradients" else mu + self._options["weight_decay"]
        if self.sink == "weights":
            scale = -self._lr
            losses = step(1 + scale * decay, scale)
        else:
            scale = 1.0
            losses = step(self._options["momentum"] if self.sink == "velocities" else 0, scale)
            if decay:
                torch._foreach_add_(sinks, weights, alpha=decay)
        if mu:
            torch._foreach_add_(sinks, space.rows("anchors", start, stop), alpha=-mu * scale)
        if self._recipe.clip_grad_norm is not None:
            _clip(sinks, self._recipe.clip_grad_norm)
        if self._corrects:
            torch._foreach_add_(sinks, space.rows("corrections", start, stop), alpha=scale)
        if self.sink == "velocities":
            torch._foreach_add_(weights, sinks, alpha=-self._lr)
        elif self.sink == "gradients":
            self._optimize(sinks, start, stop, number)
        return losses

    def _optimize(self, gradients: list[Tensor], start: int, stop: int, number: int) -> None:
        if self._moments is None:
            for row in range(start, stop):
                self._optimizers[row].step()
            return
        options, weights = self._options, self._space.rows("weights", start, stop)
        moments = [self._space.rows(purpose, start, stop) for purpose in self._moments]
        shared: dict[str, Any] = {"lr": self._lr, "weight_decay": options["weight_decay"], "maximize": False}
        if self._recipe.optimizer.target is torch.optim.SGD:
            shared |= {"momentum": options["momentum"], "nesterov": options["nesterov"], "dampening": 0.0}
            torch._fused_sgd_(weights, gradients, moments[0] if moments else [], is_first_step=False, **shared)
            return
        shared |= dict(zip(("beta1", "beta2"), options["betas"], strict=True), eps=options["eps"], amsgrad=False)
        counts = [torch.full((), number + 1, dtype=torch.float32, device=weights[0].device)] * len(weights)
        is_decoupled = self._recipe.optimizer.target is torch.optim.AdamW or options.get("decoupled_weight_decay")
        adam = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        adam(weights, gradients, moments[0], moments[1], [], counts, **shared)


def _sink(recipe: Recipe) -> str:
    """Where SGD is linear in the gradient, that is added straight to its destination and never stored."""
    if not recipe.is_usual_sgd or recipe.clip_grad_norm is not None or recipe.optimizer_options["nesterov"]:
        return "gradients"
    return "velocities" if recipe.optimizer_options["momentum"] else "weights"


def _moments(recipe: Recipe) -> tuple[str, ...] | None:
    """The state of an optimiser that has a stacked form. None means that each member gets a real one."""
    if recipe.is_usual_sgd:
        return ("velocities",) if recipe.optimizer_options["momentum"] else ()
    return ("velocities", "squares") if recipe.optimizer.target in _ADAMS and recipe.has_usual_options else None


def _clip(gradients: list[Tensor], limit: float) -> None:
    rows = [gradient.view(len(gradient), -1) for gradient in gradients]
    norms = torch.stack([torch.linalg.vector_norm(row, dim=1) for row in rows])
    factors = (limit / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp_(max=1).unsqueeze(1)
    for row in rows:
        row.mul_(factors)
