"""Runs a workflow against clients that give scripted replies, so that its arithmetic can be checked by hand."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fedctl.api import run
from fedctl.hookspecs import hookimpl
from fedctl.model import FLModel, ParamsType
from fedctl.participant import Client

Weights = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """What a client answers. With neither ``weights`` nor ``add``, it returns the model as it came.

    Args:
        weights: Its model: one number for every weight, or numbers or lists by key.
        add: Its change to the model that it was sent, in the same form.
        error: Fail with this message instead.
    """

    weights: float | Mapping[str, Any] | None = None
    _: KW_ONLY
    add: float | Mapping[str, Any] | None = None
    num_samples: float = 1
    metrics: dict[str, Any] | None = None
    extras: dict[str, Any] | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        if self.weights is not None and self.add is not None:
            raise ValueError("give either weights or add, not both")

    def __call__(self, model: FLModel, client: Client) -> FLModel:
        if self.error is not None:
            raise RuntimeError(self.error)
        reply = FLModel(params=model.params, num_samples=self.num_samples, metrics=self.metrics, extras=self.extras)
        if (values := self.weights if self.add is None else self.add) is not None:
            by_key = values if isinstance(values, Mapping) else dict.fromkeys(model.params, values)
            reply.params = {key: torch.zeros_like(model.params[key]) + torch.as_tensor(v) for key, v in by_key.items()}
            reply.params_type = ParamsType.FULL if self.add is None else ParamsType.DIFF
        return reply


Turn = Callable[[FLModel, Client], FLModel]


class Sent(NamedTuple):
    """A task, as it left the workflow."""

    client: str
    task_name: str
    round: int | None
    weights: Weights


@dataclass
class ScriptedRun:
    """Weights are lists, by key. ``saved`` has those of each unnamed save, and ``named`` the last of each name."""

    weights: Weights = field(default_factory=dict)
    saved: list[Weights] = field(default_factory=list)
    named: dict[str, Weights] = field(default_factory=dict)
    sent: list[Sent] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)


def run_scripted(
    workflow: Any,
    clients: Sequence[Turn | Sequence[Turn]],
    *,
    initial: Mapping[str, Any] | None = None,
    delays: Sequence[float] | None = None,
    config: Mapping[str, Any] | None = None,
    on_error: Literal["fail", "skip"] = "fail",
    seed: int = 0,
) -> ScriptedRun:
    """Run a workflow on the real engine, in this process, leaving no files.

    Args:
        workflow: As in a job: a name, a class, or a dict with a ``type``.
        clients: For site-1, site-2 and so on: a ``Reply``, a function of ``(model, client)``, or a list of these with
            one for each task, of which the last repeats.
        initial: The model, as numbers or lists by key; by default ``{"w": [0.0]}``.
        delays: Each client's seconds to reply, on the job clock.
        config: The job's ``clients.config``.
        on_error: Whether a client's error fails the job.
        seed: The job's seed.
    """
    stage = _Stage([list(script) if isinstance(script, Sequence) else [script] for script in clients])
    job = {
        "seed": seed,
        "workflow": workflow,
        "clients": {
            "count": len(clients),
            "reply_delay": list(delays) if delays else 0,
            "config": config or {},
            "on_error": on_error,
        },
        "model": lambda: _module({"w": [0.0]} if initial is None else initial),
        "trainer": lambda: stage,
        "executor": {"type": "local", "workers": 0},
    }
    with tempfile.TemporaryDirectory() as folder:
        result = run(job, output=folder, plugins=[stage])
    stage.record.weights, stage.record.history = _lists(result.model), result.history
    return stage.record


def _module(weights: Mapping[str, Any]) -> nn.Module:
    return nn.ParameterDict({key: nn.Parameter(torch.as_tensor(value).float()) for key, value in weights.items()})


def _lists(model: FLModel) -> Weights:
    return {} if model.params is None else {key: tensor.tolist() for key, tensor in model.params.read().items()}


class _Stage:
    """Both the job's trainer and a plugin that watches the workflow."""

    reads_overrides = True

    def __init__(self, scripts: list[list[Turn]]) -> None:
        self.record, self._scripts = ScriptedRun(), scripts
        self._turns: Counter[int] = Counter()

    @hookimpl
    def before_send(self, task_name: str, client: str, model: FLModel) -> None:
        setattr(self, task_name, self._answer)  # a task's name picks the trainer's method
        self.record.sent.append(Sent(client, task_name, model.current_round, _lists(model)))

    @hookimpl
    def save_model(self, model: FLModel, name: str | None) -> bool:
        if name is None:
            self.record.saved.append(_lists(model))
        else:
            self.record.named[name] = _lists(model)
        return True

    def _answer(self, model: FLModel, client: Client) -> FLModel:
        script, turn = self._scripts[client.index], self._turns[client.index]
        self._turns[client.index] += 1
        return script[min(turn, len(script) - 1)](model, client)
