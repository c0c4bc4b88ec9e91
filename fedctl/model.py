"""The message that travels between a workflow and its clients."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from fedctl.params import Params
from fedctl.values import freeze


class ParamsType(StrEnum):
    FULL = "FULL"
    DIFF = "DIFF"


class FLModel:
    """A model, a task or a result. The first eight fields are those of NVIDIA FLARE's class of this name.

    Args:
        params_type: ``FULL`` (the default when there are params) or, in a client's reply, ``DIFF``.
        params: Any mapping of names to tensors; it is held as ``Params``.
        num_samples: The weight of a result.
        client: Who sent a result.
        staleness: The rounds that have passed since a result's task was sent.
        error: Why a task gave no result.
        extras: Other tensors that travel either way, and are never averaged.
        metric_weights: For a metric that is not a mean over ``num_samples``, how many things it is the mean of, such
            as the tokens that are not padding. Results are pooled by these weights.
    """

    def __init__(
        self,
        params_type: ParamsType | str | None = None,
        params: Mapping[str, Any] | None = None,
        optimizer_params: Any = None,
        metrics: dict[str, Any] | None = None,
        start_round: int | None = 0,
        current_round: int | None = None,
        total_rounds: int | None = None,
        meta: dict[str, Any] | None = None,
        *,
        num_samples: float | None = None,
        client: str | None = None,
        staleness: int = 0,
        error: str | None = None,
        extras: dict[str, Any] | None = None,
        metric_weights: dict[str, float] | None = None,
    ) -> None:
        if params is None and params_type is not None:
            raise ValueError("params_type is set, but there are no params")
        self.params_type = None if params_type is None else ParamsType(params_type)
        self._params: Params | None = None
        self.params = params
        self.optimizer_params, self.metrics = optimizer_params, metrics
        self.start_round, self.current_round, self.total_rounds = start_round, current_round, total_rounds
        self.meta = {} if meta is None else meta
        self.num_samples, self.client, self.staleness, self.error = num_samples, client, staleness, error
        self.extras = {} if extras is None else extras
        self.metric_weights = metric_weights
        self._base: Params | None = None

    @property
    def params(self) -> Params:
        """None when there are none, as in a lost task. Typed as present, which is how workflows use it."""
        return self._params  # type: ignore[return-value]

    @params.setter
    def params(self, params: Mapping[str, Any] | None) -> None:
        if params is not None:
            if not isinstance(params, Params):
                params = Params.wrap(params, like=self._params)
            self.params_type = self.params_type or ParamsType.FULL
        self._params = params

    @property
    def delta(self) -> Params:
        """A result's change from the model that its task was sent, computed on each access."""
        if self._params is None or self._base is None:
            raise ValueError("only a client's result with params has a delta")
        return self._params - self._base

    def with_params(self, params: Params | None, base: Params | None = None) -> "FLModel":
        """A copy, safe from later changes to this one, that holds the given params."""
        twin = FLModel.__new__(FLModel)
        fields = twin.__dict__ = dict(self.__dict__)
        fields["_params"], fields["_base"] = None if params is None else params.forget_unrounded(), base
        fields["params_type"] = None if params is None else self.params_type or ParamsType.FULL
        for name in ("meta", "extras"):
            fields[name] = freeze(fields[name], name, arrays=True) if fields[name] else {}
        for name in ("metrics", "metric_weights", "optimizer_params"):
            if fields[name] is not None:
                fields[name] = freeze(fields[name], name, arrays=True)
        return twin

    def snapshot(self) -> "FLModel":
        """A copy that is safe from later changes to this one."""
        return self.with_params(None if self._params is None else self._params.snapshot(), self._base)

    def to_value(self) -> dict[str, Any]:
        """The fields as a dict that can be kept in ``state``. ``from_value`` is the way back."""
        return {name.removeprefix("_"): getattr(self, name) for name in _FIELDS}

    @classmethod
    def from_value(cls, value: Mapping[str, Any]) -> "FLModel":
        fields = dict(value)
        base = fields.pop("base", None)
        if fields.get("params") is None:
            fields["params_type"] = None
        model = cls(**fields)
        model._base = base
        return model

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in self.to_value().items() if value and name != "base")
        return f"FLModel({', '.join(fields)})"


_FIELDS = tuple(vars(FLModel()))
