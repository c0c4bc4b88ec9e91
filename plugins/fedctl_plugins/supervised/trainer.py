"""The `supervised` trainer: its options, and the choice between the stacked step and the ordinary loop."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from fedctl import Client, Component, FLModel, Kind, SpecError

from .evaluation import score
from .loop import least_batch, train_alone
from .objective import Objective
from .stacking.cohort import Stacker
from .stacking.compiler import reason
from .stacking.graph import UnstackableError
from .turn import Recipe, Turn

Count = Annotated[int, Field(gt=0)]
_REMEMBERED_OVERRIDES = 256
_CHUNK_EXAMPLES = 2500
_MOST_NAMES_SHOWN = 8


class Supervised:
    """Trains any module on a client's labelled examples, several clients at once where that is faster.

    Args:
        epochs: Passes over the client's data in a turn. One, unless `steps` is given.
        steps: Optimiser steps in a turn, in place of `epochs`.
        batch_size: Examples in a step. The last batch of a pass may be shorter.
        shuffle: Visit the examples in a new order in each pass.
        optimizer: Any torch optimiser. It starts afresh in each turn.
        loss: Any loss. By default the model's own, or cross-entropy for integer targets and squared error for others.
        schedule: How the learning rate changes over the rounds.
        clip_grad_norm: The largest Euclidean norm of a step's gradient.
        proximal_mu: FedProx: adds `mu / 2` times the squared distance from the received weights to the loss.
        local_keys: Patterns, such as `*.bn*`, for the tensors that each client keeps to itself.
        autocast: Compute in bfloat16 where PyTorch considers it safe.
        cohort: The most clients to train as one stacked model. 1 is the ordinary PyTorch loop.
        output: Which of a model's several outputs is its prediction: a position from 0, a key or an attribute.
    """

    requires = ("model", "data")
    validate_by_building = True
    reads_overrides = True

    def __init__(
        self,
        epochs: Count | None = None,
        steps: Count | None = None,
        batch_size: Count = 32,
        shuffle: bool = True,
        optimizer: Annotated[Component, Kind("optimizer")] = Component(torch.optim.SGD, lr=0.05),
        loss: Annotated[Component, Kind("loss")] | None = None,
        schedule: Annotated[Component, Kind("schedule")] | None = None,
        clip_grad_norm: Annotated[float, Field(gt=0)] | None = None,
        proximal_mu: Annotated[float, Field(ge=0)] = 0.0,
        local_keys: tuple[str, ...] = (),
        autocast: bool = False,
        cohort: Literal["auto"] | Count = "auto",
        output: int | str | None = None,
    ) -> None:
        if epochs is not None and steps is not None:
            raise ValueError("give either `epochs` or `steps`, not both")
        if optimizer.target is torch.optim.LBFGS and proximal_mu:
            raise ValueError("`proximal_mu` changes only the gradient, so it cannot be used with lbfgs")
        self.local_keys = local_keys
        self.cohort_size = 1
        self._cohort = cohort
        self._turn_options: dict[str, Any] = {
            "epochs": epochs,
            "steps": steps,
            "batch_size": batch_size,
            "shuffle": shuffle,
            "optimizer": optimizer,
            "loss": loss,
            "schedule": schedule,
            "clip_grad_norm": clip_grad_norm,
            "proximal_mu": proximal_mu,
            "autocast": autocast,
            "output": output,
        }
        objective = Objective(_callable(loss), autocast, output)
        rates = _callable(schedule)
        self._recipe = Recipe(
            epochs or 1, steps, batch_size, shuffle, optimizer, objective, rates, clip_grad_norm, proximal_mu
        )
        self._overridden: dict[str, Recipe] = {}
        self._stacker: Stacker | None = None
        self._reported: set[str] = set()
        self._has_reported_unreached = False
        self._least_batch = 1

    @cached_property
    def evaluation_chunk(self) -> int | None:
        """The examples in one piece of the central test set: whole batches, so that the pieces change no batch.

        A subclass with its own `evaluate` gets the whole set, as its metrics may not be means.
        """
        if type(self).evaluate is not Supervised.evaluate:
            return None
        batch_size = self._recipe.batch_size
        return -(-_CHUNK_EXAMPLES // batch_size) * batch_size

    def prepare_job(self, model: FLModel, client: Client, shard_sizes: NDArray[np.int64]) -> dict[str, Any]:
        """Decide whether clients are stacked, and how many. Returns the resolved options."""
        _adapt(self._recipe.objective, client)
        self._least_batch = least_batch(client, self._recipe)
        if self._cohort != 1:
            wanted = None if self._cohort == "auto" else self._cohort
            try:
                if type(self).train is not Supervised.train:
                    raise UnstackableError(f"{type(self).__name__} has a `train` of its own")
                self._stacker = Stacker(model.params, client, self._recipe, shard_sizes, wanted)
            except SpecError:
                raise
            except Exception as error:
                self._report(client, error)
            else:
                self.cohort_size = self._stacker.cohort_size
                client.log(f"training up to {self.cohort_size} clients at once with the stacked step")
                self._report_unreached(client, self._stacker.unreached)
        if self._stacker is None and not self._recipe.is_usual_sgd:
            # The first optimiser is slow to import. Here that is paid once, and not in every worker.
            self._recipe.optimizer.build([torch.zeros(1, 1, requires_grad=True)])
        return {"cohort": self.cohort_size}

    def train(self, model: FLModel, client: Client) -> FLModel:
        turn = self._turn(model, client)
        return self._train_alone(turn) if isinstance(turn, Turn) else turn

    def train_cohort(self, models: Sequence[FLModel], clients: Sequence[Client]) -> list[FLModel | Exception]:
        """Each client's result, or the exception that `train` would have raised for it."""
        results: dict[Client, FLModel | Exception] = {}
        turns = []
        for model, client in zip(models, clients, strict=True):
            try:
                turn = self._turn(model, client)
            except Exception as error:
                results[client] = error
                continue
            if isinstance(turn, Turn):
                turns.append(turn)
            else:
                results[client] = turn
        if self._stacker is not None:
            results.update(self._train_stacked(self._stacker, turns))
        for turn in turns:
            if turn.client not in results:
                try:
                    turn.client.reseed()
                    results[turn.client] = self._train_alone(turn)
                except Exception as error:
                    results[turn.client] = error
        return [results[client] for client in clients]

    def _train_alone(self, turn: Turn) -> FLModel:
        result, unreached = train_alone(turn)
        self._report_unreached(turn.client, unreached)
        return result

    def _train_stacked(self, stacker: Stacker, turns: list[Turn]) -> dict[Client, FLModel]:
        """The results of those turns that the stacked step could take."""
        results: dict[Client, FLModel] = {}
        groups = list(stacker.groups(turns))
        while groups:
            group = groups.pop(0)
            try:
                results.update(zip((turn.client for turn in group), stacker.train(group), strict=True))
            except Exception as error:  # if a client is at fault, the ordinary loop finds out which
                if isinstance(error, torch.OutOfMemoryError) and len(group) > 1:
                    width = stacker.halve(len(group))
                    group[0].client.log(f"out of memory; now training up to {width} clients at once", "warning")
                    groups = list(stacker.groups([turn for left in (group, *groups) for turn in left]))
                else:
                    self._report(group[0].client, error)
        return results

    def evaluate(self, model: FLModel, client: Client) -> FLModel:
        data = client.data if client.test_data is None else client.test_data
        if data is None or len(data) == 0:
            return FLModel(num_samples=0)
        recipe = self._recipe_for(model, client)
        return score(client.module, data, recipe, client.device, partial(self._log_once, client))

    def _turn(self, model: FLModel, client: Client) -> Turn | FLModel:
        """The turn to take, or the result if there is nothing to train on."""
        recipe = self._recipe_for(model, client)
        if client.data is not None and len(client.data) >= self._least_batch:
            return Turn(model, client, client.data, recipe, self._least_batch)
        if client.data:
            client.log("its one example is too few for the model's batch normalisation, and is left out", "warning")
        extras = {"control_delta": model.params.zeros_like()} if "control" in model.extras else {}
        return FLModel(params=model.params, num_samples=0, extras=extras)

    def _recipe_for(self, model: FLModel, client: Client) -> Recipe:
        if model.params is None:
            raise ValueError("the task has no params, and the supervised trainer needs a model to start from")
        changes = model.meta.get("trainer")
        recipe = self._overridden_recipe(changes) if changes else self._recipe
        _adapt(recipe.objective, client)
        return recipe

    def _overridden_recipe(self, changes: Any) -> Recipe:
        key = repr(changes)
        if key not in self._overridden:
            if len(self._overridden) >= _REMEMBERED_OVERRIDES:
                self._overridden.clear()
            try:
                self._overridden[key] = self._override(changes)
            except ValueError as error:
                raise ValueError(f"the task's meta['trainer'] is {changes!r}: {error}") from error
        return self._overridden[key]

    def _override(self, changes: Any) -> Recipe:
        if not isinstance(changes, Mapping):
            raise ValueError("it must map option names to numbers")
        if "cohort" in changes:
            raise ValueError("`cohort` cannot change from task to task")
        options, optimizers = dict(self._turn_options), self._recipe.optimizer_options
        changes = {f"optimizer.{name}" if name in optimizers else name: value for name, value in changes.items()}
        if "epochs" in changes or "steps" in changes:
            options.update(epochs=None, steps=None)
        changed = Component(Supervised, **options).override(changes)
        recipe: Recipe = changed.build()._recipe
        same_objective = all(changed.options[name] is options[name] for name in ("loss", "autocast", "output"))
        return replace(recipe, objective=self._recipe.objective) if same_objective else recipe

    def _report(self, client: Client, error: Exception) -> None:
        level = "info" if self._cohort == "auto" else "warning"
        self._log_once(client, f"using the ordinary loop: {reason(error)}", level)

    def _report_unreached(self, client: Client, names: Sequence[str]) -> None:
        """One warning is enough, although a model that branches may leave out other weights in other turns."""
        if names and not self._has_reported_unreached:
            self._has_reported_unreached = True
            more = len(names) - _MOST_NAMES_SHOWN
            shown = ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            client.log(f"no gradient reaches {shown}: freeze what is not meant to be trained", "warning")

    def _log_once(self, client: Client, message: str, level: str = "warning") -> None:
        if message not in self._reported:
            self._reported.add(message)
            client.log(message, level)


def _adapt(objective: Objective, client: Client) -> None:
    """Tell an objective what is known only once the job runs."""
    objective.move_to(client.device)
    objective.guesses = client.job.edition == 1
    objective.check_loss()


def _callable(component: Component | None) -> Any:
    """A class is built from its options. A function, such as `F.l1_loss`, is given them at each call."""
    if component is None:
        return None
    return component.build() if inspect.isclass(component.target) else partial(component.target, **component.options)
