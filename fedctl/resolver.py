"""Turns a component as a job writes it into a ``Component``, collecting every problem on the way."""

import dataclasses
import functools
import json
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NoReturn

from pydantic import Field, ImportString, NonNegativeInt, ValidationError
from pydantic_core import to_jsonable_python

from fedctl.components import AtMostAllClients, Component, InputPath, Kind, MustExist
from fedctl.document import join
from fedctl.errors import Problem, Problems, suggestion
from fedctl.hoststate import as_in_a_worker
from fedctl.jobcode import JobCode, import_path
from fedctl.policy import Policy
from fedctl.registry import Registry
from fedctl.signatures import REQUIRED, Option, is_json, signature_of
from fedctl.traversal import holds_path, map_paths, texts_in, types_in
from fedctl.validation import describe, details_by_place

PYTHON_OBJECT = "$python"
# Arguments that the engine passes, and so are not options.
SUPPLIED = {"optimizer": {"params"}, "trainer": {"engine_run_directory"}}
# How many arguments a component of these kinds is called with. A plain function that takes them needs no building.
CALL_ARGUMENTS = {"loss": 2, "schedule": 2, "partition": 3, "staleness": 1, "delay": 2, "sampler": 3}
_CALLED_BY_TRAINER = ("loss", "schedule")
# Options that go to a callable that names them, and otherwise to the engine.
ENGINE_OPTIONS = {
    "workflow": [Option("memory_gc_rounds", NonNegativeInt, 0, "Clean memory every this many rounds; 0 is never.")],
    "model": [Option("weights", InputPath | None, None, "A safetensors file to start from.")],
    "data": [
        Option(
            "partition", Annotated[Component | None, Kind("partition")], None, "How to share it out; by default, `iid`."
        ),
        Option(
            "holdout",
            Annotated[float, Field(ge=0, lt=1)],
            0.0,
            "The fraction of its examples that each client keeps for evaluation, in place of the loader's test set.",
        ),
    ],
}


def options_of(kind: str, target: Callable[..., Any]) -> dict[str, Option]:
    """What a job may write beside ``type``."""
    options = {name: o for name, o in signature_of(target).options.items() if name not in SUPPLIED.get(kind, ())}
    for extra in ENGINE_OPTIONS.get(kind, ()):
        options.setdefault(extra.name, extra)
    return options


@dataclass
class Resolved:
    component: Component
    document: dict[str, Any]  # with every default written out
    engine_options: dict[str, Any]


class ImportFailure:
    """Stands in for a module that raised on import, so that the failure is reported by the task that needed it."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, **options: Any) -> NoReturn:
        raise ImportError(self.message)


@dataclass
class Resolver:
    registry: Registry
    code: JobCode
    policy: Policy
    client_count: int | None
    problems: Problems
    import_failures: list[Problem] = dataclasses.field(default_factory=list)
    check_files: bool = True

    def resolve(self, kind: str, written: Any, path: str) -> Resolved | None:
        """None if there was a problem."""
        before = len(self.problems)
        if isinstance(written, Component):
            written = {"type": written.target, **written.options}
        written = _unmarked(written)
        given = dict(written) if isinstance(written, Mapping) else {"type": written}
        type_path = join(path, "type") if isinstance(written, Mapping) else path
        try:
            named = self.policy.own_object(path, _unmarked(given.pop("type", None)))
            name, target = self._target(kind, named, type_path)
            if not isinstance(named, str) and (":" in name or self.policy.refusal(name, target)):
                self.policy.objects[path] = name, named
        except LookupError as error:
            self.problems.append(Problem(type_path, str(error)))
            return None
        options = options_of(kind, target)
        leading = list(options.values())[: CALL_ARGUMENTS.get(kind, 0)]
        is_direct = not isinstance(target, type) and len(leading) == CALL_ARGUMENTS.get(kind)
        if is_direct := is_direct and all(
            option.default is REQUIRED and option.name not in given for option in leading
        ):
            options = {name: option for name, option in options.items() if option not in leading}
        values: dict[str, Any] = {}
        document: dict[str, Any] = {"type": name}
        for key in given:
            if key not in options and signature_of(target).open_ended and isinstance(key, str):
                options[key] = Option(key)
            elif key not in options:
                hint = suggestion(str(key), options) or "; it takes none"
                self.problems.append(Problem(join(path, key), f"unknown option of {name!r}{hint}"))
        for option in options.values():
            self._option(option, given, join(path, option.name), values, document)
        if not self.policy.trusted and path not in self.policy.objects and len(self.problems) == before:
            for key in (key for key in given if not options[key].kind):
                self._confine_texts(options[key], given[key], join(path, key))
        if len(self.problems) > before:
            return None
        engine_options = {
            extra.name: values.pop(extra.name, extra.default) if options[extra.name] is extra else extra.default
            for extra in ENGINE_OPTIONS.get(kind, ())
        }
        if is_direct and kind not in _CALLED_BY_TRAINER:
            target = functools.partial(functools.partial, target)
        return Resolved(Component(target, **values), document, engine_options)

    def _target(self, kind: str, written: Any, path: str) -> tuple[str, Callable[..., Any]]:
        if written is None or is_json(written) != isinstance(written, str):
            raise LookupError(f'the {kind} is a name, or an object with a "type"')
        if not isinstance(written, str):
            name, target = self.registry.name_of(kind, written) or import_path(written), written
        elif ":" in written:
            name, target = written, self._imported(kind, written, path)
        else:
            name, offer = written, self.registry.find(kind, written)
            try:
                target = offer.load()
            except Exception as error:
                raise LookupError(f"{name!r} of {offer.origin} failed to load: {error}") from None
            if refusal := self.policy.refusal(name, target):
                raise LookupError(refusal)
        if kind == "plugin" and (isinstance(target, ModuleType) or not callable(target)):
            return name, lambda: target
        if not callable(target) or (kind == "model" and hasattr(type(target), "state_dict")):
            raise LookupError(f"expected a class or function that builds the {kind}, not a {type(target).__name__}")
        return name, target

    def _imported(self, kind: str, name: str, path: str) -> Any:
        if not self.policy.trusted:
            raise LookupError(f"{name!r} names code, which this host does not allow; use a registered {kind}")
        module_name, _, attribute = name.partition(":")
        if "<" in attribute:
            raise LookupError(f"{name} cannot be imported; if it was a Python object, pass that object again")
        if module_name.endswith(".py") or not all(part.isidentifier() for part in module_name.split(".")):
            raise LookupError(f"{module_name!r} is not a module's name; a class in a/my_nets.py is a.my_nets:Class")
        try:
            is_loaded = module_name in sys.modules and not self.code.holds(module_name)
            with nullcontext() if is_loaded else as_in_a_worker(self.code):
                found: Any = self.code.module(module_name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                raise LookupError(f"no module {module_name!r} in {self.code.base} or installed") from None
            message = f"importing {module_name!r} failed:\n{traceback.format_exc().rstrip()}"
            if kind not in ("trainer", "model", "data"):
                raise LookupError(message) from None
            self.import_failures.append(Problem(path, message))
            return ImportFailure(message)
        for part in filter(None, attribute.split(".")):
            if not hasattr(found, part):
                public = (key for key in dir(found) if not key.startswith("_"))
                raise LookupError(f"{module_name!r} has no {attribute!r}{suggestion(part, public)}")
            found = getattr(found, part)
        return found

    def _option(
        self, option: Option, given: Mapping[str, Any], path: str, values: dict[str, Any], document: dict[str, Any]
    ) -> None:
        name, value = option.name, given.get(option.name, option.default)
        if value is REQUIRED:
            self.problems.append(Problem(path, "this is required"))
            return
        if option.kind and (value is not None or option.default is not None):
            if isinstance(value, dict) and "type" not in value and isinstance(option.default, Component):
                value = {"type": option.default.target, **option.default.options, **value}
            if nested := self.resolve(option.kind, value, path):
                values[name], document[name] = nested.component, nested.document
            return
        if (marked := _unmarked(value)) is not value and (own := self.policy.own_object(path, marked)) is not marked:
            value = own
        written = jsonable(value)
        # A default, also when a run's job.json spells it out, is the callable's own and need not fit its annotation.
        is_default = name not in given or (
            option.default is not REQUIRED and json.dumps(written) == json.dumps(jsonable(option.default))
        )
        is_infinite = isinstance(written, float) and not math.isfinite(written)
        if name in given or not (is_infinite or PYTHON_OBJECT in json.dumps(written)):
            document[name] = written
        try:
            if not is_default or (name in given and not is_json(value)):
                if _unmarked(written) is not written and not is_json(value):
                    self.policy.objects[path] = _unmarked(written), value
                value = self._validated(option, value)
                values[name] = map_paths(value, lambda found: self._located(found, option, chosen=True))
            elif holds_path(option.default):  # any other is left to the callable: a copy of a sentinel is none
                values[name] = map_paths(option.default, lambda found: self._located(found, option, chosen=False))
        except ValidationError as error:
            self.problems.extend(option_problems(error, value, path))
        except (ValueError, OSError, RuntimeError) as error:  # the last two: an overlong path, a loop of links
            self.problems.append(Problem(path, str(error)))
        else:
            limit = self.client_count
            if AtMostAllClients in option.markers and limit and isinstance(value, int) and value > limit:
                self.problems.append(Problem(path, f"needs {value} clients, but the job has {limit}"))

    def _validated(self, option: Option, value: Any) -> Any:
        if isinstance(value, dict) and PYTHON_OBJECT in value:
            raise ValueError(f"JSON could not hold {value[PYTHON_OBJECT]}; pass that object again")
        types = list(types_in(option.annotation))
        if not self.policy.trusted and any(part is ImportString or type(part) is ImportString for part in types):
            raise ValueError("this option names code, which this host does not allow")
        value = option.validate(value)
        is_path = str in types and any(isinstance(part, type) and issubclass(part, PathLike) for part in types)
        return Path(value) if is_path and isinstance(value, str) else value  # `str | Path` is a path too

    def _confine_texts(self, option: Option, value: Any, path: str) -> None:
        choices = {part for part in types_in(option.annotation) if isinstance(part, str)}  # of a Literal
        try:
            for text in set(texts_in(value)) - choices:
                self.policy.confine_text(text, self.code.base)
        except (ValueError, OSError, RuntimeError) as error:
            self.problems.append(Problem(path, str(error)))

    def _located(self, path: Path, option: Option, chosen: bool) -> Path:
        """``chosen`` is False for a default: the component's own, unless it lies in a folder that a tenant fills."""
        is_free = self.policy.trusted or not (chosen or (self.policy.files and not path.expanduser().is_absolute()))
        located = (
            (self.code.base / path.expanduser()).resolve() if is_free else self.policy.confine(path, self.code.base)
        )
        if MustExist in option.markers and self.check_files and not located.exists():
            raise ValueError(f"{located} does not exist")
        return located


def jsonable(value: Any) -> Any:
    """A value for the run's job.json, with a marker in place of whatever JSON cannot hold."""
    if is_json(value):
        return value
    try:
        return to_jsonable_python(value, fallback=lambda other: {PYTHON_OBJECT: import_path(other)})
    except ValueError:
        return {PYTHON_OBJECT: import_path(value)}


def _unmarked(value: Any) -> Any:
    """The name inside a marker that ``jsonable`` wrote, or else the value itself."""
    return value[PYTHON_OBJECT] if isinstance(value, dict) and value.keys() == {PYTHON_OBJECT} else value


def option_problems(error: ValidationError, value: Any, path: str) -> list[Problem]:
    """Those of the option at ``path``, which ``Option.validate`` checked as the one item of a list."""
    places = details_by_place(error, [value])
    return [Problem(join(path, *place[1:]), describe(details)) for place, details in places.items()]
