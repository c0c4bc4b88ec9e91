"""Whether a site's copy of the job is the server's: the same model, trainer, filters and data, paths aside."""

import contextlib
import hashlib
import inspect
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from fedctl import Component, Layout, Problem, Workload, import_path

ANYTHING = "<local>"
_NAMES_A_PATH = re.compile(r"(.*_)?(path|dir|directory|folder|root|file|filename)s?")


def terms_of(workload: Workload, site: str, layout: Layout) -> dict[str, Any]:
    """What one site runs, with its own overrides and every default, as JSON."""
    source = workload.own_data.get(site) or workload.data
    data = source and _described(source.loader)
    if source and isinstance(data, dict):
        data = {"partition": _described(source.partition), "holdout": source.holdout, **data}
    place = {"count": len(workload.names), "position": workload.names.find(site)}
    shapes = [row[:3] for row in layout.to_json()]
    return {
        "model": _described(workload.model),
        "tensors": hashlib.sha256(json.dumps(shapes).encode()).hexdigest(),
        "trainer": _described(workload.own_trainers.get(site, workload.trainer)),
        "filters": _described(workload.filters),
        "data": data,
        "clients": place if takes_a_share(workload, site) else ANYTHING,
    }


def takes_a_share(workload: Workload, site: str) -> bool:
    """Whether the site's data is part of a dataset that all have, so that they must agree on who gets which."""
    source = workload.own_data.get(site) or workload.data
    return source is not None and (source.partition is not None or site not in workload.own_data)


def options_of(component: Component) -> dict[str, Any]:
    """With the defaults."""
    defaults = {}
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(component.target).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return {**defaults, **component.options}


def paths_in(option: Any) -> list[Path]:
    """Those of an option that is a path, or a list or dict of them."""
    items = option.values() if isinstance(option, dict) else option if isinstance(option, list | tuple) else [option]
    return list(items) if all(isinstance(item, Path) for item in items) else []


def _described(value: Any, name: str = "") -> Any:
    if isinstance(value, Component):
        if not hasattr(value.target, "__qualname__"):  # such as a module that only the other side can import
            return ANYTHING
        return {**_described(options_of(value)), "type": import_path(value.target)}
    if paths_in(value) or (isinstance(value, str) and _NAMES_A_PATH.fullmatch(name)):
        return ANYTHING
    if isinstance(value, dict):
        return {str(key): _described(item, str(key)) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return _described(sorted(value, key=str), name)
    if isinstance(value, list | tuple):
        return [_described(item, name) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return to_jsonable_python(value, fallback=import_path, bytes_mode="hex")


def disagreements(server: dict[str, Any], site: dict[str, Any]) -> list[Problem]:
    problems = list(_compared({**server, "tensors": None}, {**site, "tensors": None}, ""))
    if not problems and server["tensors"] != site.get("tensors"):
        return [Problem("model", "builds other tensors at the site than at the server: their code differs")]
    return problems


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
