"""Finds the types, texts and paths inside an option, at any depth."""

import dataclasses
import typing
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel


def types_in(annotation: Any) -> Iterator[Any]:
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from types_in(argument)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from texts_in(item)


def map_paths(value: Any, locate: Callable[[Path], Path]) -> Any:
    if isinstance(value, PurePath):
        return locate(Path(value))
    if type(value) in (list, tuple, set, frozenset, deque):
        return type(value)(map_paths(item, locate) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_paths(item, locate) for item in value)
    if type(value) is dict:
        return {map_paths(key, locate): map_paths(item, locate) for key, item in value.items()}
    if isinstance(value, BaseModel):
        return value.model_copy(update=map_paths(dict(value), locate))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return dataclasses.replace(value, **map_paths(fields, locate))
    return value


def holds_path(value: Any) -> bool:
    found: dict[Path, Path] = {}
    map_paths(value, lambda path: found.setdefault(path, path))
    return bool(found)
