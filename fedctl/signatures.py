"""Reads a callable's options from its signature and docstring, for validation, the schema and the listings."""

import collections.abc
import inspect
import json
import pathlib
import re
import sys
import typing
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter

from fedctl import components

REQUIRED: Any = inspect.Parameter.empty
# Linters move these under `if TYPE_CHECKING`, where they cannot be read. A path must still be known for one.
_USUAL_NAMES = {**vars(collections.abc), **vars(pathlib), **vars(components), "pathlib": pathlib}


def is_json(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_json, value))
    if isinstance(value, dict):
        return all(type(key) is str and is_json(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)


@dataclass
class Option:
    name: str
    annotation: Any = Any
    default: Any = REQUIRED
    description: str = ""

    @cached_property
    def markers(self) -> list[Any]:
        return list(_markers(self.annotation))

    @cached_property
    def kind(self) -> str | None:
        """The kind of component that this option holds, if it holds one."""
        return next((marker.name for marker in self.markers if isinstance(marker, components.Kind)), None)

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        # Inside a list, so that the config is allowed whatever the annotation is.
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        try:
            return TypeAdapter(list[self.annotation], config=config)  # type: ignore[name-defined]
        except Exception as error:
            if isinstance(error, PydanticUserError) or "pydantic" in type(error).__module__:
                return TypeAdapter(list[Any])  # a type that pydantic cannot check, such as a Protocol
            raise

    def validate(self, value: Any) -> Any:
        """Raises pydantic's ValidationError. JSON is held to its types: neither "5" nor true is an integer."""
        if is_json(value):
            [valid] = self.adapter.validate_json(json.dumps([value]), strict=True)
        else:
            [valid] = self.adapter.validate_python([value])
        # For an Iterable, pydantic gives an iterator that checks nothing until it is read, and can be read only once.
        return list(valid) if isinstance(valid, Iterator) and not isinstance(value, Iterator) else valid


@dataclass
class Signature:
    options: dict[str, Option]
    open_ended: bool  # takes **kwargs
    summary: str


_cache: weakref.WeakKeyDictionary[Callable[..., Any], Signature] = weakref.WeakKeyDictionary()


def signature_of(target: Callable[..., Any]) -> Signature:
    try:
        return _cache.get(target) or _cache.setdefault(target, _read(target))
    except TypeError:  # no weak reference to it
        return _read(target)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if sys.version_info >= (3, 14):  # where annotations are evaluated now, and may name what does not exist
        from annotationlib import Format

        return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
    return list(inspect.signature(function).parameters.values())


def _read(target: Callable[..., Any]) -> Signature:
    docstring = (target.__doc__ if isinstance(target, type) else inspect.getdoc(target)) or ""
    descriptions = _argument_docs(inspect.cleandoc(docstring))
    options: dict[str, Option] = {}
    open_ended = False
    for function, skipped in _constructors(target):
        try:
            parameters = parameters_of(function)[skipped:]
        except ValueError:  # written in C
            open_ended = True
            break
        namespace = _namespace(target, function)
        for parameter in parameters:
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            # A subclass may pass a base's required arguments itself, so only its optional ones are inherited.
            if named and not (open_ended and parameter.default is REQUIRED):
                option = Option(
                    parameter.name,
                    _evaluated(parameter.annotation, namespace),
                    parameter.default,
                    descriptions.get(parameter.name, ""),
                )
                options.setdefault(parameter.name, option)
        if not (open_ended := any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)):
            break
    return Signature(options, open_ended, " ".join(docstring.strip().split("\n\n")[0].split()))


def _constructors(target: Callable[..., Any]) -> list[tuple[Callable[..., Any], int]]:
    """What takes the options, with the leading parameters to skip. ``**kwargs`` leads on to a base class."""
    if not isinstance(target, type) or hasattr(target, "__signature__"):
        return [(target, 0)]
    owners = [cls for cls in target.__mro__ if "__init__" in vars(cls) and cls.__module__ not in ("builtins", "typing")]
    constructors = [(vars(cls)["__init__"], 1) for cls in owners if cls.__module__ != "torch.nn.modules.module"]
    return constructors or ([] if owners else [(target, 0)])


def _namespace(target: Callable[..., Any], function: Callable[..., Any]) -> dict[str, Any]:
    """The names that annotations can use. A dataclass's inherited fields were written in its bases' modules."""
    namespace = dict(_USUAL_NAMES)
    for cls in reversed(getattr(target, "__mro__", ())):
        namespace |= getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return namespace | dict(getattr(inspect.unwrap(function), "__globals__", {}))


def _evaluated(annotation: Any, namespace: dict[str, Any]) -> Any:
    if annotation is REQUIRED:
        return Any
    holder = type("holder", (), {"__annotations__": {"option": annotation}})
    try:
        return typing.get_type_hints(holder, namespace, namespace, include_extras=True)["option"]
    except (NameError, AttributeError, TypeError, SyntaxError):  # a name that only type checkers see, or prose
        return Any


def _markers(annotation: Any) -> Iterator[Any]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        yield from arguments[1:]
    for argument in arguments:
        yield from _markers(argument)


def _argument_docs(docstring: str) -> dict[str, str]:
    """The entries of a Google-style ``Args:`` section."""
    section = re.search(r"^Args:\n((?: +.*\n?|\n)+)", docstring, re.MULTILINE)
    entries = re.findall(r"^ {4}(\w+)(?: \(.*?\))?: (.*(?:\n {5,}.*)*)", section[1] if section else "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}
