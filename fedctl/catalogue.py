"""Describes the components on offer, from the same signatures that validate them: a listing, and the JSON Schema."""

import contextlib
import json
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from pydantic import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from fedctl.components import Component, Kind
from fedctl.registry import Offer, Registry
from fedctl.resolver import PYTHON_OBJECT, jsonable, options_of
from fedctl.signatures import REQUIRED, Option, signature_of
from fedctl.spec import ClientsSpec, JobSpec

_SECONDS = {"type": "number", "minimum": 0}
_IMPORT_PATH = {"type": "string", "pattern": ":", "description": "module:attribute"}
_CUSTOM_FORMS = [_IMPORT_PATH, {"type": "object", "required": ["type"], "properties": {"type": _IMPORT_PATH}}]


def _reference(kind: str, nullable: bool) -> dict[str, Any]:
    pointer = {"$ref": f"#/$defs/{kind}"}
    return {"anyOf": [pointer, {"type": "null"}]} if nullable else pointer


@dataclass
class Described:
    kind: str
    name: str
    origin: str
    summary: str
    options: dict[str, Option] = field(default_factory=dict)
    open_ended: bool = False


def _described(offer: Offer) -> Described:
    target = offer.load()
    if isinstance(target, ModuleType) or not callable(target):
        return Described(offer.kind, offer.name, offer.origin, (target.__doc__ or "").split("\n")[0])
    signature, options = signature_of(target), options_of(offer.kind, target)
    return Described(offer.kind, offer.name, offer.origin, signature.summary, options, signature.open_ended)


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {"not": {}}  # a Python object, which a job file cannot hold


class Catalogue:
    """``failures`` describes each plugin or component that could not be loaded."""

    def __init__(self) -> None:
        self._registry = Registry()
        self.failures = list(self._registry.failures)
        self.components: list[Described] = []
        for offer in self._registry:
            try:
                self.components.append(_described(offer))
            except Exception as error:
                self.failures.append(f"{offer.kind} {offer.name!r} of {offer.origin} failed to load: {error}")

    def default_of(self, option: Option) -> str | None:
        """As a job file would write it. None if it is required, or if JSON cannot hold it."""
        default = option.default
        if isinstance(default, Component) and option.kind:
            name = self._registry.name_of(option.kind, default.target)
            default = {"type": name, **default.options} if default.options else name
        text = None if default is REQUIRED else json.dumps(jsonable(default))
        return None if text is None or PYTHON_OBJECT in text else text

    def schema(self) -> dict[str, Any]:
        schema = JobSpec.model_json_schema()
        definitions = schema["$defs"]
        kinds = {option.kind for component in self.components for option in component.options.values() if option.kind}
        for section, part in ((JobSpec, schema), (ClientsSpec, definitions["ClientsSpec"])):
            for name, info in section.model_fields.items():
                for kind in (marker.name for marker in info.metadata if isinstance(marker, Kind)):
                    kinds.add(kind)
                    entry = _reference(kind, nullable=info.default is None)
                    if kind == "delay":
                        entry = {"anyOf": [_SECONDS, {"type": "array", "items": _SECONDS}, entry]}
                    part["properties"][name] |= {"items": entry} if isinstance(info.default, list) else entry
        for kind in sorted(kinds):
            components = [component for component in self.components if component.kind == kind]
            names = [{"enum": [component.name for component in components]}] if components else []
            forms = [self._object_schema(component, definitions) for component in components]
            definitions[kind] = {"anyOf": [*names, *forms, *_CUSTOM_FORMS]}
        return {"$schema": GenerateJsonSchema.schema_dialect, **schema}

    def _object_schema(self, component: Described, definitions: dict[str, Any]) -> dict[str, Any]:
        properties: dict[str, Any] = {"type": {"const": component.name, "description": component.summary}}
        for name, option in component.options.items():
            if option.kind:
                entry = _reference(option.kind, nullable=option.default is None)
            else:
                whole: dict[str, Any] = {"items": {}}
                with contextlib.suppress(PydanticUserError):  # one plugin's unfinished type must not cost the schema
                    whole = option.adapter.json_schema(schema_generator=_Lenient)
                definitions.update(whole.get("$defs", {}))
                entry = whole["items"]
            default = self.default_of(option)
            properties[name] = {
                **entry,
                **({"description": option.description} if option.description else {}),
                **({"default": json.loads(default)} if default else {}),
            }
        return {
            "type": "object",
            "properties": properties,
            "required": ["type", *(name for name, option in component.options.items() if option.default is REQUIRED)],
            "additionalProperties": component.open_ended,
        }
