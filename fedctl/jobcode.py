"""Imports the modules beside a job file under a name of the job's own.

Two jobs' modules of one name therefore never collide, ``sys.path`` is left alone, and an edited file is read afresh.
"""

import builtins
import importlib
import importlib.util
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = "_fedctl_job_"
_OWN_PACKAGES = ("fedctl", "fedctl_plugins", "fedctl_workflows")


class JobCode:
    def __init__(self, base: Path, package: str | None = None, trusted: bool = True) -> None:
        self.base, self.trusted = base, trusted
        self.package = package or PREFIX + secrets.token_hex(4)
        self.default_dtype: Any = None  # torch's, as this code left it in the host
        self._builtins = {**vars(builtins), "__import__": self._import}

    def __reduce__(self) -> tuple[Any, ...]:
        return JobCode, (self.base, self.package, self.trusted)

    def enter(self) -> None:
        """In a worker: make the job's folder the working one, and importable if its code is trusted."""
        os.chdir(self.base)
        if self.trusted:
            sys.path.append(str(self.base))
        else:
            os.environ["PYTHONSAFEPATH"] = "1"  # or a child Python would import from the working directory

    def holds(self, name: str) -> bool:
        """Whether a module's top-level package lies beside the job file."""
        top = name.partition(".")[0]
        if not self.trusted or not top.isidentifier() or top in _OWN_PACKAGES or top == "__main__":
            return False
        if (self.base / f"{top}.py").is_file() or (self.base / top / "__init__.py").is_file():
            return True
        # A bare folder may be data that shares its name with an installed package.
        return (self.base / top).is_dir() and top not in sys.modules and importlib.util.find_spec(top) is None

    def module(self, name: str) -> ModuleType:
        """A module beside the job file, or else an installed one."""
        return self.load(f"{self.package}.{name}") if self.holds(name) else importlib.import_module(name)

    def load(self, private_name: str) -> ModuleType:
        if private_name in sys.modules:
            return sys.modules[private_name]
        parent_name, _, last = private_name.rpartition(".")
        parent = self.load(parent_name) if parent_name else None
        if private_name in sys.modules:  # its package imported it
            return sys.modules[private_name]
        stem = self.base.joinpath(*private_name.split(".")[1:])
        candidates = (stem / "__init__.py", stem.with_name(f"{last}.py")) if parent else ()
        source = next((path for path in candidates if path.is_file()), None)
        if source is None and not stem.is_dir():
            name = public_name(private_name)
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = sys.modules[private_name] = ModuleType(private_name)
        vars(module).update(__builtins__=self._builtins, __package__=parent_name)
        if source is None or source.name == "__init__.py":
            vars(module).update(__path__=[str(stem)], __package__=private_name)
        if source is not None:
            module.__file__ = str(source)
            try:
                exec(compile(source.read_bytes(), source, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[private_name]
                raise
        if parent:
            setattr(parent, last, module)
        return module

    def new_main(self, script: Path) -> ModuleType:
        """An empty ``__main__`` in which to run a script, whose imports look in ``base`` first."""
        module = ModuleType("__main__")
        vars(module).update(__builtins__=self._builtins, __file__=str(script))
        return module

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level:
            package = (globals or {})["__package__"]
            module = self.load(importlib.util.resolve_name("." * level + name, package))
        elif top not in sys.stdlib_module_names and self.holds(name):
            module = self.load(f"{self.package}.{name}")
        else:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        for item in fromlist or ():
            if item != "*" and not hasattr(module, item) and hasattr(module, "__path__"):
                self.load(f"{module.__name__}.{item}")
        return module if fromlist else self.load(f"{self.package}.{top}")

    def close(self) -> None:
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == self.package]:
            del sys.modules[name]


def public_name(module_name: str) -> str:
    """A module's name as its author knows it."""
    return module_name.partition(".")[2] if module_name.startswith(PREFIX) else module_name


def is_built_in(target: object) -> bool:
    """Whether a class or function comes with fedctl."""
    return import_path(target).partition(":")[0].partition(".")[0] in _OWN_PACKAGES


def import_path(target: object) -> str:
    """The ``module:attribute`` that names a class, function or module."""
    if isinstance(target, ModuleType):
        return f"{public_name(target.__name__)}:"
    if (name := getattr(target, "__qualname__", None)) is None:
        return f"{public_name(type(target).__module__)}:<{type(target).__qualname__} object>"
    return f"{public_name(target.__module__)}:{name}"
