"""A job as plain data: reading the file, applying ``--set``, and spelling JSON paths."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedctl.errors import Problem, SpecError
from fedctl.jobcode import import_path

MAX_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000_000
TOO_DEEP = f"the job is nested more than {MAX_DEPTH} levels deep, which is the limit"
_SCALARS = frozenset({bool, int, float, str, type(None)})
# Where a bare string is short for {"type": string}.
COMPONENT_KEYS = {"workflow": None, "model": None, "data": None, "trainer": "supervised", "executor": "local"}


def join(path: str, *keys: object) -> str:
    for key in keys:
        path += f"[{key}]" if isinstance(key, int) else f".{key}" if path else str(key)
    return path


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SpecError(f"{path} is larger than {MAX_BYTES >> 20} MB, which is the limit for a job file")
        return json.loads(content, object_pairs_hook=_Object)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise SpecError(f"{path} line {error.lineno} column {error.colno}: {_explain(error)}") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise SpecError(f"{path} line {line}: not UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise SpecError(TOO_DEEP) from None
    except SpecError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise SpecError(f"{path}: {error}") from None


def _explain(error: json.JSONDecodeError) -> str:
    found, before = error.doc[error.pos : error.pos + 1], error.doc[: error.pos].rstrip()
    if not error.doc.strip():
        return "the file is empty"
    if found and found in "/#":
        return "JSON does not allow comments"
    if found and found in "]}" and before.endswith(","):
        return "JSON does not allow a comma before a closing bracket"
    if found and found in "'\u201c\u201d\u2018\u2019":
        return 'JSON strings need plain double quotes (")'
    if "escape" in error.msg:
        return "a backslash must be doubled in JSON; in a path, / works too"
    return f"{error.msg} (found {found!r})" if found else f"{error.msg} (the file ends early)"


def copied(value: Any, problems: list[Problem], path: str = "", depth: int = 0) -> Any:
    """A copy of the containers, so that the caller's dict is never changed. Notes each repeated key."""
    _count_values(value, depth, {})
    return _copied(value, problems, path)


def _count_values(value: Any, depth: int, counted: dict[tuple[int, int], int]) -> int:
    """Raises SpecError past a limit. A part that is used in many places, as YAML's anchors are, is walked once."""
    if not isinstance(value, Mapping | list | tuple) or not value:
        return 0
    if depth >= MAX_DEPTH:
        raise SpecError(TOO_DEEP)
    if (count := counted.get((id(value), depth))) is None:
        count = len(value)
        for item in value.values() if isinstance(value, Mapping) else value:
            if count > MAX_VALUES:
                break
            if type(item) not in _SCALARS:
                count += _count_values(item, depth + 1, counted)
        counted[id(value), depth] = count
    if count > MAX_VALUES:
        raise SpecError(f"the job holds more than {MAX_VALUES:,} values, which is the limit")
    return count


def _copied(value: Any, problems: list[Problem], path: str) -> Any:
    if isinstance(value, Mapping):
        problems.extend(Problem(join(path, key), "this key is repeated") for key in getattr(value, "repeated", ()))
        return {k: v if type(v) in _SCALARS else _copied(v, problems, join(path, k)) for k, v in value.items()}
    if isinstance(value, list):
        return [v if type(v) in _SCALARS else _copied(v, problems, join(path, i)) for i, v in enumerate(value)]
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """Each is ``path=value``, where the value is JSON or else a string."""
    settings = {}
    for text in texts:
        path, equals, value = text.partition("=")
        if not equals or not path:
            raise SpecError(f"--set takes PATH=VALUE, such as workflow.num_rounds=10, but got {text!r}")
        try:
            settings[path] = json.loads(value, object_pairs_hook=_Object)
        except (ValueError, RecursionError):
            settings[path] = value
    return settings


def apply_settings(document: dict[str, Any], settings: Mapping[str, Any]) -> None:
    if not isinstance(settings, Mapping) or not all(isinstance(path, str) for path in settings):
        raise SpecError('set takes a dict by JSON path, such as {"workflow.num_rounds": 10}')
    # Types go first, so that the order of the settings cannot cost one of them its effect.
    for path in sorted(settings, key=lambda path: (path.count("."), not path.endswith(".type"))):
        *parents, last = path.replace("[", ".").replace("]", "").split(".")
        if len(parents) >= MAX_DEPTH:
            raise SpecError(TOO_DEEP)
        repeated: list[Problem] = []
        value = copied(settings[path], repeated, path, len(parents) + 1)
        if repeated:
            raise SpecError(repeated)
        node: Any = document
        for name in parents:
            key = _key(node, name, path)
            child = node[key] if isinstance(node, list) else node.get(key)
            if child is None and node is document:
                child = COMPONENT_KEYS.get(name)
            if not isinstance(child, dict | list):
                child = {"type": child} if isinstance(child, str) or callable(child) else {}
            node[key] = node = child
        if last == "type" and isinstance(node, dict) and "type" in node and _name(node["type"]) != _name(value):
            node.clear()
        node[_key(node, last, path)] = value


def _name(component_type: Any) -> str:
    return component_type if isinstance(component_type, str) else import_path(component_type)


def _key(node: Any, name: str, path: str) -> Any:
    if not isinstance(node, list):
        return name
    if name not in map(str, range(len(node))):
        raise SpecError([Problem(path, f"{name!r} is not a position in a list of {len(node)}")])
    return int(name)


def merged(component: Any, changes: Any) -> Any:
    """A component with some options replaced, at any depth. A change of ``type`` drops the old options."""
    if not isinstance(changes, dict):
        return changes
    if isinstance(component, str) or callable(component):
        component = {"type": component}
    if not isinstance(component, dict) or changes.get("type", component.get("type")) != component.get("type"):
        return changes
    return {**component, **{key: merged(component.get(key), value) for key, value in changes.items()}}


def differences(old: Any, new: Any, path: str = "") -> Iterator[Problem]:
    """Where two resolved documents disagree. A key that only one has is an option added between releases."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key in new):
            yield from differences(old[key], new[key], join(path, key))
    elif old != new:
        yield Problem(path, f"was {json.dumps(old)[:80]}, and is now {json.dumps(new)[:80]}")
