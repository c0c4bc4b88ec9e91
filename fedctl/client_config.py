"""What a client's entry in ``clients.config`` means to the engine, beyond the settings that a job's own code reads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fedctl.components import Component
from fedctl.document import join
from fedctl.errors import Problem, SpecError
from fedctl.registry import Registry
from fedctl.resolver import ENGINE_OPTIONS, Resolved
from fedctl.spec import CheckpointSpec, ClientsSpec, EvaluateSpec, JobSpec, StopSpec
from fedctl.traversal import holds_path
from fedctl.workload import DataSource

TAKES_SHARE = "takes_share"
PATH_NAME = r"(.*[._])?(path|dir|directory|folder|root|file|filename)s?"  # of an option that says where something is
_DATA_KEYS = {option.name for option in ENGINE_OPTIONS["data"]}
_JOB_KEYS = {*JobSpec.model_fields, *ClientsSpec.model_fields, *_DATA_KEYS} - {"trainer", "data", "name"}
_SECTION_KEYS = {
    "evaluate": EvaluateSpec.model_fields.keys(),
    "stop": StopSpec.model_fields.keys(),
    "checkpoint": CheckpointSpec.model_fields.keys(),
}
_COMPONENT_KEYS = ("model", "workflow", "executor", "reply_delay", "offline", "sampler", "partition")
_LISTED_KINDS = {"filters": "filter", "plugins": "plugin"}


def ignored_sections(
    config: Mapping[str, Mapping[str, Any]], document: Mapping[str, Any], registry: Registry, is_read: bool
) -> Iterator[Problem]:
    """Keys that are meant to change a part of the job for one client, and would do nothing.

    ``is_read`` says that the job has code of its own, which may read any key. Then the value must show what is meant.
    """
    for name, settings in config.items():
        for key, value in settings.items():
            if key in _JOB_KEYS and (not is_read or _is_written_as_section(key, value, document, registry)):
                advice = "put it under this client's data" if key in _DATA_KEYS else "set it for the whole job"
                yield Problem(
                    join("clients.config", name, key),
                    f"only trainer and data can differ by client, so this would be ignored: {advice}, "
                    "or use another key for a setting that your own code reads",
                )


def _is_written_as_section(key: str, value: Any, document: Mapping[str, Any], registry: Registry) -> bool:
    if key in _LISTED_KINDS:
        names = {offer.name for offer in registry if offer.kind == _LISTED_KINDS[key]}
        items = value if isinstance(value, list) else [value]
        return any(item in names or ":" in item if isinstance(item, str) else _is_component(item) for item in items)
    if key in _COMPONENT_KEYS and _is_component(value):
        return True
    # Some of the section's own options, as one would override the trainer's.
    known = document.get(key) if key in _COMPONENT_KEYS else _SECTION_KEYS.get(key)
    return isinstance(value, dict) and bool(value) and all(option in (known or ()) for option in value)


def _is_component(value: Any) -> bool:
    return callable(value) or isinstance(value, Component) or (isinstance(value, dict) and "type" in value)


def own_source(written: Any, own: Resolved, common: Resolved | None, everyone_has_own: bool, path: str) -> DataSource:
    """What a client loads. ``written`` is its data entry, and ``own`` that entry over the job's ``common`` one."""
    changes = written if isinstance(written, dict) else {}
    takes_share = changes.get(TAKES_SHARE)
    source = DataSource(own.component, **own.engine_options)

    def refusal(key: str, message: str) -> SpecError:
        return SpecError([Problem(join(path, key), message)])

    if not isinstance(takes_share, bool | None):
        raise refusal(TAKES_SHARE, "should be true or false")
    if takes_share and common is None:
        raise refusal(TAKES_SHARE, "needs a data entry for the whole job, complete in itself, to take a share of")
    if takes_share is None and _names_own_data(changes, own, common, everyone_has_own):
        takes_share = False
    names_partition = "partition" in changes and "partition" not in own.component.options
    if takes_share is False or (names_partition and source.partition is None):
        return source if names_partition else source._replace(partition=None)
    if common is None:
        if source.partition is None or names_partition:
            return source
        raise SpecError([Problem("data.partition", "needs one dataset to deal: give data all its required options")])
    if names_partition and own.document["partition"] != common.document["partition"]:
        raise refusal("partition", "would give this client rows that others have; set it for the whole job")
    return source._replace(takes_share=takes_share)


def _names_own_data(changes: Mapping[str, Any], own: Resolved, common: Resolved | None, everyone_has_own: bool) -> bool:
    """Whether the entry names another loader, or another place for its training data."""
    if common is not None and own.component.target is not common.component.target:
        return True
    options = own.component.options
    places = [name for name in changes if holds_path(options.get(name)) or re.fullmatch(PATH_NAME, name)]
    places = [name for name in places if not name.startswith("test")]
    if common is None or everyone_has_own:
        return bool(places)
    return any(options.get(name) != common.component.options.get(name) for name in places)
