"""Puts pydantic's errors in the terms of a job file."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

Place = tuple[Any, ...]  # the keys and positions that lead to a value


def details_by_place(error: ValidationError, value: Any) -> dict[Place, list[Any]]:
    """What is wrong at each place in ``value``. A union has a detail for each of its members."""
    details: dict[Place, list[Any]] = {}
    for detail in error.errors(include_url=False):
        details.setdefault(_place_of(detail, value), []).append(detail)
    # Where one member of a union got further inside, that member is the one that was meant.
    entered = {place[:length] for place in details for length in range(len(place))}
    return {place: found for place, found in details.items() if place not in entered}


def _place_of(detail: Any, value: Any) -> Place:
    """Pydantic's location, without the names that it gives to the members of a union."""
    place = []
    for key in detail["loc"]:
        is_key = isinstance(value, Mapping) and key in value
        is_position = isinstance(value, list | tuple) and isinstance(key, int) and key < len(value)
        if is_key or is_position:
            place.append(key)
            value = value[key]
    if detail["type"] in ("missing", "missing_argument"):
        place.append(detail["loc"][-1])
    return tuple(place)


def describe(details: list[Any]) -> str:
    """One message for one place, which names each choice that a union offers."""
    for detail in details:
        if detail["type"] == "missing":
            return "this is required"
        if detail["type"] == "value_error":
            return str(detail["ctx"]["error"])
        if detail["type"] == "too_long":
            return f"has {detail['ctx']['actual_length']} entries, but the limit is {detail['ctx']['max_length']}"
    possible = [detail for detail in details if detail["type"] != "needs_python_object"]
    if not possible:
        return "is annotated with a class that JSON cannot hold; take a name or a number there, or pass it from Python"
    first, *others = dict.fromkeys(map(_expectation, possible))
    expected = " or ".join([first, *(other.removeprefix("should be ") for other in others)])
    return f"{expected}, but is {json.dumps(possible[0]['input'], default=repr, skipkeys=True)[:60]}"


def _expectation(detail: Any) -> str:
    return "should be an object" if detail["type"] == "model_type" else str(detail["msg"]).removeprefix("Input ")
