"""The ordinary PyTorch training loop: the reference for the stacked step, and the way for all that it cannot do."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedctl import Client, FLModel, Params, Problem, SpecError

from .batches import load_batches
from .packing import pack, pieces_of
from .pooling import pool
from .turn import Recipe, Turn


def least_batch(client: Client, recipe: Recipe) -> int:
    """2 for a model whose batch normalisation cannot train on a single example, and otherwise 1."""
    module = client.module
    if client.data and any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()):
        try:
            [batch] = load_batches(client.data.dataset, [client.data.indices[:1]], client.device)
            with torch.no_grad():
                recipe.objective(copy.deepcopy(module), batch, client.device)
        except Exception as error:  # any other fault is for the first task to report
            return 2 if "more than 1 value per channel" in str(error) and recipe.batch_size > 1 else 1
    return 1


def train_alone(turn: Turn) -> tuple[FLModel, list[str]]:
    """The turn's result, and the names of the trainable weights that got no gradient in any of its steps."""
    params, recipe, device = turn.model.params, turn.recipe, turn.client.device
    module = turn.client.module
    if not module.training:  # a subclass may have scored it first
        module.train()
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    optimizer = _LightSGD(turn, parameters) if recipe.is_usual_sgd else turn.build_optimizer(parameters.values())
    needs_closure = _needs_closure(type(optimizer).step)
    anchors = {name: parameter.detach().clone() for name, parameter in parameters.items() if recipe.proximal_mu}
    adjusts = bool(anchors) or recipe.clip_grad_norm is not None or turn.control is not None
    losses: list[tuple[Tensor, Tensor | float]] = []
    unreached = list(parameters)

    def differentiate(batch: Any, step: int) -> Tensor:
        _forget_gradients(parameters)
        outcome = recipe.objective(module, batch, device)
        outcome.loss.backward()
        if len(losses) == step:  # an optimiser that searches along a line calls this several times a step
            losses.append(recipe.objective.mean(outcome, len(turn.batches[step])))
        if unreached:
            unreached[:] = [name for name in unreached if parameters[name].grad is None]
        if adjusts:
            _give_idle_weights_gradients(turn, parameters, unreached)
            _adjust_gradients(turn, parameters, anchors)
        return outcome.loss

    with torch.enable_grad():
        for step, batch in enumerate(load_batches(turn.data.dataset, turn.batches, device)):
            if needs_closure:
                optimizer.step(partial(differentiate, batch, step))  # type: ignore[arg-type]
            else:
                differentiate(batch, step)
                optimizer.step()
    _forget_gradients(parameters)

    tensors = module.state_dict(keep_vars=True)
    _check_shapes(tensors, params)
    trained = pack(params.empty_like(), pieces_of(params.layout, tensors))
    return turn.finish(trained, tensors, pool(losses)), unreached


def _check_shapes(tensors: Mapping[str, Tensor], params: Params) -> None:
    if reason := params.layout.mismatch({name: tensor.shape for name, tensor in tensors.items()}):
        message = (
            f"training changed its tensors: {reason}. "
            "If they take their shapes on first use, run one batch through the model before returning it"
        )
        raise SpecError([Problem("model", message)])


class _LightSGD:
    """PyTorch's SGD without the `Optimizer` class, which is slow to import and to call."""

    def __init__(self, turn: Turn, parameters: Mapping[str, Tensor]) -> None:
        options = turn.recipe.optimizer_options
        self._options = {name: options[name] for name in ("weight_decay", "momentum", "dampening", "nesterov")}
        self._options.update(lr=options["lr"] * turn.lr_factor, maximize=False)
        self._velocities: dict[Tensor, Tensor | None] = dict.fromkeys(parameters.values())

    def step(self, closure: None = None) -> None:
        parameters = [parameter for parameter in self._velocities if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not self._options["momentum"] and not self._options["weight_decay"]:
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-self._options["lr"])
            return
        velocities = [self._velocities[parameter] for parameter in parameters]
        with torch.no_grad():
            sgd(parameters, gradients, velocities, any(gradient.is_sparse for gradient in gradients), **self._options)
        if self._options["momentum"]:
            self._velocities.update(zip(parameters, velocities, strict=True))


def _forget_gradients(parameters: Mapping[str, Tensor]) -> None:
    for parameter in parameters.values():
        parameter.grad = None


def _give_idle_weights_gradients(turn: Turn, parameters: Mapping[str, Tensor], unreached: Collection[str]) -> None:
    """FedProx and SCAFFOLD also move the weights of a branch that this batch did not take."""
    if turn.client.job.edition == 1:
        return
    corrections = {} if turn.control is None else turn.control.correction
    for name, parameter in parameters.items():
        if parameter.grad is None:
            is_pulled_back = turn.recipe.proximal_mu and name not in unreached
            if is_pulled_back or (name in corrections and corrections[name].any()):
                parameter.grad = torch.zeros_like(parameter)


def _adjust_gradients(turn: Turn, parameters: Mapping[str, Tensor], anchors: Mapping[str, Tensor]) -> None:
    recipe = turn.recipe
    for parameter in parameters.values():
        if parameter.grad is not None and parameter.grad.is_sparse:  # the adjustments reach every row of a table
            parameter.grad = parameter.grad.to_dense()
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    for name in gradients.keys() & anchors.keys():
        gradients[name].add_(parameters[name].detach() - anchors[name], alpha=recipe.proximal_mu)
    if recipe.clip_grad_norm is not None:
        nn.utils.clip_grad_norm_(parameters.values(), recipe.clip_grad_norm)
    if turn.control is not None:
        for name in gradients.keys() & turn.control.correction.keys():
            gradients[name].add_(turn.control.correction[name])
    if recipe.optimizer.target is torch.optim.SparseAdam:  # it takes no other kind
        for name, gradient in gradients.items():
            parameters[name].grad = gradient.to_sparse(1)


@cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
