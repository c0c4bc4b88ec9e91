"""The shape of a job. The options of its components are checked against their own signatures, in ``resolver``."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_serializer, model_validator

from fedctl.components import Kind
from fedctl.document import copied, join, read_document
from fedctl.errors import Problem, Problems, SpecError, suggestion
from fedctl.jobcode import import_path
from fedctl.validation import describe, details_by_place

FORMAT_VERSION = 1
EDITION = 2
MAX_CLIENTS = 10_000_000
MAX_NAME_BYTES = 64  # a client's name becomes a file's name and a certificate's
MAX_LISTED = 100


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def written(self) -> dict[str, Any]:
        """What was given, or changed since. Unlike ``model_dump``, it leaves Python objects as they are."""
        document = {}
        for name, info in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Section):
                value = value.written()
            is_filled = isinstance(value, list | dict) and value
            if not info.exclude and (name in self.model_fields_set or is_filled):
                document[name] = value
        return document


class ClientsSpec(Section):
    count: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 0
    """How many clients there are, named site-1 to site-N."""
    names: list[Annotated[str, Field(min_length=1)]] | None = None
    """The clients' names, of up to 64 bytes each, in place of a count."""
    config: dict[str, dict[str, Any]] = {}
    """Settings by client name. The keys `trainer` and `data` override those components' options."""
    reply_delay: Annotated[Any, Kind("delay")] = 0
    """Seconds from a task's sending to its result: a number, a list with one per client, or a component."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a task is lost."""
    offline: Annotated[Any, Kind("offline")] = None
    """When clients are out of reach."""
    sampler: Annotated[Any, Kind("sampler")] = "uniform"
    """How `sample_clients` chooses among the idle clients."""
    on_error: Literal["fail", "skip"] = "fail"
    """Whether a client's error fails the job, or only costs that task."""
    delta_updates: bool = False
    """Whether real sites upload their change instead of their whole model."""
    overrides: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    """The trainer's options that a task may change at a real site, each with its range, as in `{"lr": [0, 0.1]}`."""

    @field_validator("overrides")
    @classmethod
    def _ordered(cls, overrides: dict[str, list[float]]) -> dict[str, list[float]]:
        for name, (least, most) in overrides.items():
            if least > most:
                raise ValueError(f"the range of {name!r} must have its least value first")
        return overrides

    @field_validator("names")
    @classmethod
    def _usable(cls, names: list[str] | None) -> list[str] | None:
        if long := next((name for name in names or () if len(name.encode()) > MAX_NAME_BYTES), None):
            raise ValueError(f"{long[:80]!r} is longer than {MAX_NAME_BYTES} bytes, which is the limit")
        if repeated := [name for name, count in Counter(names or ()).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is repeated")
        return names

    @model_validator(mode="after")
    def _counted(self) -> Self:
        if self.names is not None and self.count not in (0, len(self.names)):
            raise ValueError(f"count is {self.count}, but there are {len(self.names)} names")
        if not self.count and not self.names:
            raise ValueError("give a count or names")
        vars(self)["count"] = self.count or len(self.names or ())
        return self


class BestSpec(Section):
    metric: str
    mode: Literal["min", "max"]


class EvaluateSpec(Section):
    every: Annotated[int, Field(ge=0)] = 1
    """Rounds between evaluations; 0 evaluates only the last round."""
    best: str | BestSpec | None = None
    """Keep the best model by this metric. Unless its name says which way is better, give `metric` and `mode`."""


class StopSpec(Section):
    metric: str
    """A metric of the history."""
    at_least: float | None = None
    """Stop once the metric reaches this."""
    at_most: float | None = None
    """Stop once the metric falls to this."""

    @model_validator(mode="after")
    def _one_bound(self) -> Self:
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError("give exactly one of at_least and at_most")
        return self


class CheckpointSpec(Section):
    every_seconds: Annotated[float, Field(ge=0)] = 30.0
    """The least wall time between checkpoints; 0 writes one after each round."""
    accept_changed_data: bool = False
    """Go on with a run although its data has changed. It holds for the one command that sets it."""


class JobSpec(Section):
    """A federated-learning job."""

    json_schema: Annotated[str | None, Field(alias="$schema", exclude=True)] = None
    """For editors; fedctl ignores it."""
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    """The version of this format."""
    edition: Annotated[int, Field(ge=1, le=EDITION)] = EDITION
    """Whose results to give where releases differ. 1 is release 0.1.0's, and a run that it began keeps that."""
    base: str | None = None
    """The folder that paths and modules are relative to, if not the job file's own."""
    name: str = "job"
    """A label, also used for the run directory."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The source of all the job's randomness."""
    workflow: Annotated[Any, Kind("workflow")]
    """What the controller does."""
    clients: ClientsSpec
    """Who takes part, and how they behave."""
    model: Annotated[Any, Kind("model")] = None
    """Builds the `nn.Module`."""
    data: Annotated[Any, Kind("data")] = None
    """Loads the datasets."""
    trainer: Annotated[Any, Kind("trainer")] = "supervised"
    """What a client does with a task."""
    executor: Annotated[Any, Kind("executor")] = "local"
    """Where tasks run."""
    evaluate: EvaluateSpec = Field(default_factory=EvaluateSpec)
    """When the saved model is scored."""
    stop: StopSpec | None = None
    """Ends the job early."""
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    """How often progress is stored for `resume`."""
    filters: Annotated[list[Any], Kind("filter"), Field(max_length=MAX_LISTED)] = []
    """Applied in order to each update before it leaves its client, and undone on arrival."""
    plugins: Annotated[list[Any], Kind("plugin"), Field(max_length=MAX_LISTED)] = []
    """Hook implementations for this job."""

    if not TYPE_CHECKING:  # which keeps the fields' signature

        def __init__(self, /, **sections: Any) -> None:
            try:
                super().__init__(**sections)
            except ValidationError as error:
                raise SpecError(problems_of(error, sections)) from None

        __init__.__pydantic_base_init__ = True  # or pydantic would call it when validating, and wrap the error

    @field_validator("format_version")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"this release reads formats up to {FORMAT_VERSION}; upgrade fedctl")
        return version

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a job file, remembering its folder. Its components are checked when it is run."""
        problems = Problems()
        document = copied(read_document(Path(path)), problems)
        try:
            spec = cls.model_validate(document)
        except ValidationError as error:
            problems.extend(problems_of(error, document))
        if problems:
            raise SpecError(problems)
        spec.base = str((Path(path).parent / (spec.base or "")).resolve())
        return spec

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a job file. Raises SpecError naming whatever JSON cannot hold."""
        document = as_json(self.written())
        Path(path).write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    @model_serializer(mode="wrap", when_used="json")
    def _name_objects(self, serialize: Any) -> Any:
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        named = as_json({name: value for name, value in fields.items() if not isinstance(value, Section)})
        clients = self.clients.model_copy(update=as_json(dict(self.clients), "clients"))
        return serialize(self.model_copy(update={**named, "clients": clients}))


def as_json(value: Any, path: str = "") -> Any:
    """Part of a job, with its classes and functions written as ``module:attribute``."""
    if isinstance(value, dict):
        return {key: as_json(item, join(path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, join(path, i)) for i, item in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = import_path(value)
    if "<" in name or name.startswith("__main__:"):
        raise SpecError([Problem(path, f"JSON cannot hold {name}: use a class or function of an importable module")])
    return name


_SECTIONS: dict[tuple[Any, ...], type[Section]] = {
    (): JobSpec,
    ("clients",): ClientsSpec,
    ("evaluate",): EvaluateSpec,
    ("evaluate", "best"): BestSpec,
    ("stop",): StopSpec,
    ("checkpoint",): CheckpointSpec,
}


def problems_of(error: ValidationError, written: Any) -> Iterator[Problem]:
    """Those of a job, as it was ``written``."""
    for place, details in details_by_place(error, written).items():
        kind, message = details[0]["type"], describe(details)
        if kind == "extra_forbidden" and place[:-1] in _SECTIONS:
            known = _SECTIONS[place[:-1]].model_fields.keys() - {"json_schema"}
            message = f"unknown key{suggestion(str(place[-1]), known)}"
        elif kind == "model_type" and place == ("clients",):
            message += '; write {"count": 3} or {"names": ["a", "b"]}'
        yield Problem(join("", *place), message)
