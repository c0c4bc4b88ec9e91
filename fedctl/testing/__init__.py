"""A kit for testing plugins. Its names load on first use, because pytest imports this package as it starts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedctl.testing.executors import check_executor as check_executor
    from fedctl.testing.scripted import Reply as Reply
    from fedctl.testing.scripted import run_scripted as run_scripted
    from fedctl.testing.trials import CheckError as CheckError
    from fedctl.testing.workflows import check_workflow as check_workflow

_HOMES = {
    "CheckError": "trials",
    "Reply": "scripted",
    "check_executor": "executors",
    "check_workflow": "workflows",
    "run_scripted": "scripted",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
