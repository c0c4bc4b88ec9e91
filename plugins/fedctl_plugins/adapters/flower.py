"""The `flower` trainer."""

import contextlib
import functools
import inspect
import operator
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic.json_schema import SkipJsonSchema
from torch import Tensor

from fedctl import Client, FLModel, JobCode

from .flower_context import Scalar, context_of, import_flower, store_state
from .folders import ClientFolders
from .residents import Residents


class Flower:
    """Runs an unmodified Flower `NumPyClient`. Its list of arrays is the model's `state_dict`, in order.

    Args:
        client: As `module:attribute`: a `client_fn`, called for each turn; or a `NumPyClient` class or instance, of
            which each client keeps its own.
        options: Keyword arguments for that class or function.
        config: The `config` of `fit` and `evaluate`, beside the round and the task's `meta`.
        run_config: The `run_config` of Flower's `Context`.
        node_config: Its `node_config`, beside `partition-id` and `num-partitions`.
    """

    names_code = True
    reads_overrides = True
    meta_is_options = True
    validate_by_building = True
    resident = True

    def __init__(
        self,
        client: str | SkipJsonSchema[Callable[..., Any]],
        options: dict[str, Any] | None = None,
        config: dict[str, Scalar] | None = None,
        run_config: dict[str, Scalar] | None = None,
        node_config: dict[str, Scalar] | None = None,
        engine_run_directory: Path | None = None,
    ) -> None:
        if isinstance(client, str) and not re.fullmatch(r"[\w.]+:[\w.]+", client):
            raise ValueError(f"client must be module:attribute, such as client_app:client_fn, but is {client!r}")
        self._source, self._options, self._config = client, options or {}, config or {}
        self._run_config, self._node_config = run_config or {}, node_config or {}
        self._client_fn: Callable[..., Any] | None = None
        self._own_imports: dict[int, Any] = {}
        self._kept: Residents[tuple[Any, Any]] = Residents("the Flower client", lambda _: None)
        self._folders = ClientFolders(engine_run_directory)

    def run_task(self, name: str, model: FLModel, client: Client) -> FLModel:
        if name not in ("train", "evaluate", "validate", "submit_model"):
            raise ValueError(f"a Flower client can train, evaluate and submit_model, but the task is {name!r}")
        with contextlib.chdir(client.job.folder):  # several clients may share the import
            build = functools.partial(self._build, self._target(client), client)
        with self._folders.entered(client):
            params = model.params or _initial_params(build, client)
            client.reseed()
            if self._client_fn:
                numpy_client, context = build()
            else:
                numpy_client, context = self._kept.of(client, build)
                client.reseed()
            reply = _call(numpy_client, name, params, self._config_for(model))
        store_state(context, client)
        return reply

    def finish(self, client: Client) -> None:
        self._kept.drop(client)
        self._folders.tidy(client)

    def _target(self, client: Client) -> Any:
        """A `client_fn` is imported once, as in Flower's simulator, and anything else once for each client."""
        if target := self._client_fn or self._own_imports.get(client.index):
            return target
        import_flower()
        target = self._source
        if isinstance(target, str):
            module, _, attribute = target.partition(":")
            code = JobCode(client.job.folder)
            weakref.finalize(self, code.close)
            client.reseed_for("flower")
            target = operator.attrgetter(attribute)(code.module(module))
        if inspect.isroutine(target) or isinstance(target, functools.partial):
            self._client_fn = target
        self._own_imports[client.index] = target
        return target

    def _build(self, target: Any, client: Client) -> tuple[Any, Any]:
        from flwr.client import ClientApp, NumPyClient

        if isinstance(target, ClientApp):
            raise TypeError(f"{self._source} is a ClientApp: name the client_fn that it was given")
        context = context_of(client, self._run_config, self._node_config)
        if not isinstance(target, NumPyClient):
            supplied = {"context": context, "cid": str(client.index), "partition_id": client.index}
            names = inspect.signature(target).parameters
            if self._client_fn and len(names) == 1 and not self._options:  # Flower passes it whatever its name
                target = target(supplied.get(next(iter(names)), context))
            else:
                target = target(**{**{name: supplied[name] for name in names if name in supplied}, **self._options})
        built = getattr(target, "numpy_client", target)  # what to_client() wrapped
        if not isinstance(built, NumPyClient):
            raise TypeError(f"{self._source} gave a {type(built).__name__}, not a NumPyClient")
        return built, context

    def _config_for(self, model: FLModel) -> dict[str, Scalar]:
        number = (model.current_round or 0) + 1  # Flower counts from 1
        given = {**model.meta, **model.meta.get("trainer", {})}
        scalars = {key: value for key, value in given.items() if isinstance(value, Scalar)}
        return {"server_round": number, "current_round": number, **self._config, **scalars}


def _initial_params(build: Callable[[], tuple[Any, Any]], client: Client) -> dict[str, Tensor]:
    """For a job with no model. Each client builds it under the same seed, so that all start from one point."""
    client.reseed_for("model", None)
    if not (arrays := build()[0].get_parameters({})):
        raise ValueError("the job has no model, and the client's get_parameters gave no arrays")
    return {f"array{i}": torch.tensor(array) for i, array in enumerate(arrays)}


def _call(numpy_client: Any, task: str, params: Mapping[str, Tensor], config: dict[str, Scalar]) -> FLModel:
    if task == "submit_model":
        return FLModel(params=_named(numpy_client.get_parameters(config), params))
    arrays = [tensor.cpu().numpy() for tensor in params.values()]
    if task == "train":
        arrays, count, metrics = numpy_client.fit(arrays, config)
        return FLModel(params=_named(arrays, params), metrics=metrics, num_samples=count)
    loss, count, metrics = numpy_client.evaluate(arrays, config)
    return FLModel(metrics={"loss": loss, **metrics}, num_samples=count)


def _named(arrays: Sequence[Any], params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if len(arrays) != len(params):
        raise ValueError(f"the client gave {len(arrays)} arrays, but the model's state_dict has {len(params)} tensors")
    # No copy where torch can share the array: the engine makes its own.
    tensors = (torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays)
    return dict(zip(params, tensors, strict=True))
