"""The parts of a graph's JSON Schema that pydantic cannot know, and the schema as text."""

import json
from typing import Any

from baton.settings.schema.setting import settings_of, unsupported_flags_of
from baton.settings.schema.validators import SchemaAsWritten, choice_schema

Schema = dict[str, Any]

_UNQUOTED = {"false": False, "0": 0, "true": True, "1": 1}


def complete_schema(schema: Schema, keys: Any) -> None:
    """Add the flags and the short form of a `Keys` class to the schema of its fields."""
    del schema["title"]
    schema["additionalProperties"] = False
    schema["type"] = ["object", "null"]
    if keys.short_form:
        short = schema["properties"][keys.short_form]
        schema |= short | {"type": ["object", *short["type"]], "description": keys.__doc__}
    if keys.settings:
        flags = _flags(keys.settings)
        kept = {key: flag for key, flag in flags.items() if key not in keys.set_elsewhere}
        schema["properties"] = kept | schema["properties"]
        for setting in settings_of(keys.settings):
            if setting.dotted:
                pattern = rf"^{setting.flag[2:]}\."
                schema.setdefault("patternProperties", {})[pattern] = {"description": setting.help}


def schema_text(schema: Any, indent: str = "") -> str:
    """JSON with one line for each key of a graph."""
    flat, inner = json.dumps(schema), indent + "  "
    if '"properties"' not in flat and flat.count('"description"') <= 1:
        return flat
    lines = [f"{json.dumps(key)}: {schema_text(item, inner)}" for key, item in schema.items()]
    return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"


def _flags(cls: type) -> Schema:
    properties: Schema = {}
    for setting in settings_of(cls):
        if setting.dotted:
            continue
        value = setting.adapter.json_schema(schema_generator=SchemaAsWritten)
        if setting.repeatable:
            value = {"anyOf": [value, {"type": "array", "items": value}]}
        properties |= {flag[2:]: value for flag in setting.flags + setting.negations}
        properties[setting.flag[2:]] = {"description": setting.help} | value
    for unsupported in unsupported_flags_of(cls):
        if unsupported.harmless:
            unquoted = [_UNQUOTED[word] for word in unsupported.harmless if word in _UNQUOTED]
            value = {"deprecated": True} | choice_schema([*unsupported.harmless, *unquoted])
            properties |= {flag[2:]: value for flag in unsupported.flags}
    return properties
