"""Whether a site's copy of the job is the server's: the same model, trainer, filters and data.

The server sends its terms and the site compares, so that none of the site's values reaches the server.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AnyUrl, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from fedctl import Component, Layout, Problem, Workload, import_path

ANYTHING = "<local>"  # stands for a value that is each machine's own

_NAMES_A_PATH = re.compile(r"(.*_)?(path|dir|directory|folder|root|file|filename)s?")
_NAMES_ACCESS = re.compile(
    r"(.*_)?(dsn|url|uri|host|hostname|port|server|endpoint|address|connection|conn|connection_string|database|db"
    r"|dbname|bucket|user|username|password|passwd|pwd|pw|passphrase|secret|credentials?|auth)"
    r"|((api|access|auth|hf|session)_)?token|(api|access|secret|private)_?key(_id)?|((db|database|user)_)?pass"
)
_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")


def terms_of(workload: Workload, site: str, layout: Layout, share_data: bool) -> dict[str, Any]:
    """What one site runs, with its own overrides and every default, as JSON."""
    source = workload.own_data.get(site) or workload.data
    data = source and _described(source.loader, of_data=True)
    if source and isinstance(data, dict):
        own = dict.fromkeys(getattr(source.loader.target, "own_at_sites", ()), ANYTHING)
        data = {"partition": _described(source.partition), "holdout": source.holdout, **data, **own}
    place = {"count": len(workload.names), "position": workload.names.find(site)}
    shapes = [row[:3] for row in layout.to_json()]
    return {
        "model": _described(workload.model),
        "tensors": hashlib.sha256(json.dumps(shapes).encode()).hexdigest(),
        "trainer": _described(workload.own_trainers.get(site, workload.trainer)),
        "filters": _described(workload.filters),
        "data": data,
        "executor": {"share_data": share_data},
        "clients": place if share_data else ANYTHING,  # they decide who gets which share
    }


def options_of(component: Component) -> dict[str, Any]:
    """A component's options, with the defaults."""
    defaults = {}
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(component.target).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return {**defaults, **component.options}


def paths_in(option: Any) -> list[Path]:
    """Those of an option that is a path, or a list or dict of them."""
    items = option.values() if isinstance(option, dict) else option if isinstance(option, list | tuple) else [option]
    return list(items) if all(isinstance(item, Path) for item in items) else []


def _is_own(value: Any, name: str, of_data: bool) -> bool:
    """Whether an option says where something is, or how to reach it."""
    if paths_in(value) or isinstance(value, SecretStr | SecretBytes):
        return True
    if isinstance(value, str) and _NAMES_A_PATH.fullmatch(name):
        return True
    is_url = isinstance(value, AnyUrl) or (isinstance(value, str) and _URL.match(value))
    return of_data and bool(is_url or _NAMES_ACCESS.fullmatch(name.lower()))


def _described(value: Any, name: str = "", of_data: bool = False) -> Any:
    if isinstance(value, Component):
        if isinstance(value.target, functools.partial) and value.target.func is functools.partial:
            value = Component(value.target.args[0], **value.options)  # a plain function, which needs no building
        if not hasattr(value.target, "__qualname__"):  # such as a module that only the other side can import
            return ANYTHING
        options = {key: _described(item, key, of_data) for key, item in options_of(value).items()}
        return {**options, "type": import_path(value.target)}
    if _is_own(value, name, of_data):
        return ANYTHING
    if isinstance(value, dict):  # a key with a number or a list may be a table's column, whatever its name
        return {str(key): _described(item, str(key), of_data and isinstance(item, str)) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return _described(sorted(value, key=str), name)
    if isinstance(value, list | tuple):
        return [_described(item, name, of_data) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return to_jsonable_python(value, fallback=import_path, bytes_mode="hex")


def disagreements(server: dict[str, Any], site: dict[str, Any]) -> list[Problem]:
    """Each difference, with both values. These are for the site's owner alone."""
    problems = list(_compared({**server, "tensors": None}, {**site, "tensors": None}, ""))
    if not problems and server.get("tensors") != site["tensors"]:
        return [Problem("model", "builds other tensors at the site than at the server: their code differs")]
    return problems


def option_in(path: str) -> str:
    """The part of a difference's path that the server may learn. A deeper key could be one of the site's values."""
    return ".".join(re.sub(r"\[.*", "", path).split(".")[:2])


def _compared(server: Any, site: Any, path: str) -> Iterator[Problem]:
    if ANYTHING in (server, site):
        return
    if isinstance(server, dict) and isinstance(site, dict):
        for key in ["type"] if server.get("type") != site.get("type") else {**server, **site}:
            yield from _compared(server.get(key), site.get(key), f"{path}.{key}" if path else key)
    elif isinstance(server, list) and isinstance(site, list) and len(server) == len(site):
        for i, (ours, theirs) in enumerate(zip(server, site, strict=True)):
            yield from _compared(ours, theirs, f"{path}[{i}]")
    elif server != site:
        yield Problem(path, f"is {json.dumps(site)[:80]} at the site, but {json.dumps(server)[:80]} at the server")
