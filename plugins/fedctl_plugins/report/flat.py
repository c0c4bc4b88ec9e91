"""Nested metrics and options, by dotted name."""

from collections.abc import Mapping
from typing import Any


def flatten(value: Any, name: str = "") -> dict[str, Any]:
    """A list is opened only if it holds components."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= flatten(item, f"{name}.{key}" if name else str(key))
    return flat


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that can be drawn."""
    return {name: float(value) for name, value in flatten(metrics).items() if isinstance(value, int | float)}
