"""Carries a job's code from the host to its own workers. Nothing here touches a disk or a network peer."""

import contextlib
import io
import marshal
import pickle
import site
import sys
import threading
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from fedctl.jobcode import PREFIX, JobCode

# cloudpickle's by-value list is global.
_by_value_lock = threading.Lock()


def _importable(module: ModuleType, elsewhere: bool) -> bool:
    """Whether a fresh interpreter with this ``sys.path`` would find the same file under the module's name."""
    spec, search = None, None
    parts = module.__name__.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0].startswith((PREFIX, "fedctl")) or parts[0] == "torch":
        return True
    if not (getattr(module, "__file__", None) or ".py").endswith(".py"):  # compiled code cannot travel by value
        return True
    if elsewhere:  # another machine has the installed packages, and nothing else of this ``sys.path``
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        return any(map(Path(getattr(module, "__file__", None) or folders[0]).is_relative_to, folders))
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        finders = [f for f in sys.meta_path if "pytest" not in type(f).__module__]  # pytest's exists only here
        spec = next(filter(None, (finder.find_spec(name, search) for finder in finders)), None)
        if spec is None:
            return False
        search = list(spec.submodule_search_locations or ())
    return spec is not None and spec.origin == getattr(module, "__file__", None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, undo: contextlib.ExitStack, elsewhere: bool) -> None:
        super().__init__(file)
        self._undo, self._elsewhere = undo, elsewhere
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file name that tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(value, type | FunctionType | ModuleType) and name in sys.modules and name not in self._seen:
            self._seen.add(name)
            if not _importable(module := sys.modules[name], self._elsewhere):
                cloudpickle.register_pickle_by_value(module)
                self._undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, code: JobCode) -> None:
        super().__init__(file)
        self._code = code

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(self._code.package):
            self._code.load(module)
        return super().find_class(module, name)


def ship(value: Any, elsewhere: bool = False) -> bytes:
    """Classes and functions go by name where a worker can import them, and otherwise by value.

    ``elsewhere`` is for workers on other machines.
    """
    file = io.BytesIO()
    with _by_value_lock, contextlib.ExitStack() as undo:
        _Pickler(file, undo, elsewhere).dump(value)
    return file.getvalue()


def unship(shipped: bytes, code: JobCode) -> Any:
    return _Unpickler(io.BytesIO(shipped), code).load()
