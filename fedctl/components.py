"""A component: a callable with validated options, and the annotations that describe options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedctl.errors import suggestion


class Component:
    """``target`` and the ``options`` to call it with. Also the way to write the default of a nested option."""

    def __init__(self, target: Callable[..., Any], /, **options: Any) -> None:
        self.target, self.options = target, options

    def build(self, *args: Any, **more: Any) -> Any:
        return self.target(*args, **{**self.options, **more})

    def override(self, changes: Mapping[str, Any]) -> "Component":
        """A copy with some numbers changed. A dict or a dotted key reaches into a nested component."""
        from fedctl.signatures import signature_of  # it imports this module

        signature, options = signature_of(self.target), dict(self.options)
        for key, value in changes.items():
            name, dot, rest = key.partition(".")
            option = signature.options.get(name)
            if option is None and not signature.open_ended:
                raise ValueError(f"cannot override the unknown option {name!r}{suggestion(name, signature.options)}")
            current = options.get(name, option and option.default)
            if isinstance(current, Component) and (dot or isinstance(value, Mapping)):
                options[name] = current.override({rest: value} if dot else value)
            elif isinstance(value, int | float) and not dot:
                options[name] = option.validate(value) if option else value
            else:
                raise ValueError(f"only numbers can be overridden, but {key!r} is {value!r}")
        return Component(self.target, **options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Component({getattr(self.target, '__qualname__', self.target)}{options})"


@dataclass(frozen=True)
class Kind:
    """Marks an option as a nested component: ``Annotated[Component, Kind("optimizer")]``."""

    name: str


class AtMostAllClients:
    """Marks a number that may not exceed the job's count of clients."""


class MustExist:
    """Marks a path that the job reads."""


ClientCount = Annotated[int, Field(ge=1), AtMostAllClients]
InputPath = Annotated[Path, MustExist]
