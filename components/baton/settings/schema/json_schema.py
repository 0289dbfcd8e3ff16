"""The JSON Schema of a settings class's flags, as a graph writes them."""

import json
from collections.abc import Iterable
from typing import Any

from baton.settings.schema.setting import Setting, refusals_of, settings_of

Schema = dict[str, Any]

SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
DEFINITIONS: Schema = {
    "unsetOrVariable": {"type": ["null", "string"], "pattern": r"^$|\$\{"},
    "quotedInteger": {"type": "string", "pattern": r"^\s*[-+]?[0-9][0-9_]*(\.0*)?\s*$"},
    "quotedNumber": {"type": "string", "pattern": r"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9]+)?\s*$"},
    "switch": {"enum": [True, False, 1, 0, "true", "false", "yes", "no", "on", "off", "1", "0"]},
}


def flags_schema(cls: type) -> Schema:
    properties: Schema = {}
    dotted: Schema = {}
    for each in settings_of(cls):
        if each.dotted:
            dotted[rf"^{each.flag[2:]}\."] = {"description": each.help}
            continue
        for flag in each.flags + each.negations:
            properties[flag[2:]] = _value(each)
        properties[each.flag[2:]] = {"description": each.help} | _value(each)
    for refusal in refusals_of(cls):
        for flag in refusal.flags if refusal.harmless else ():
            harmless = [*refusal.harmless, *([False, 0] if "false" in refusal.harmless else [])]
            properties[flag[2:]] = {"deprecated": True} | choice_schema(harmless)
    return {"properties": properties} | ({"patternProperties": dotted} if dotted else {})


def schema_text(schema: Any, indent: str = "") -> str:
    """JSON with one line for each key of a graph."""
    flat, inner = json.dumps(schema), indent + "  "
    has_keys = '"properties"' in flat or flat.count('"description"') > 1
    if not has_keys or not isinstance(schema, dict | list):
        return flat
    if isinstance(schema, list):
        lines, ends = [schema_text(item, inner) for item in schema], "[]"
    else:
        lines = [f"{json.dumps(key)}: {schema_text(item, inner)}" for key, item in schema.items()]
        ends = "{}"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def or_variable(*alternatives: Schema) -> Schema:
    return {"anyOf": [*alternatives, _defined("unsetOrVariable")]}


def choice_schema(choices: Iterable[object]) -> Schema:
    return or_variable({"enum": list(choices)})


def number_schema(whole: bool, **bounds: float | None) -> Schema:
    limits = {name: bound for name, bound in bounds.items() if bound is not None}
    number = {"type": "integer" if whole else "number"} | limits
    return or_variable(number, _defined("quotedInteger" if whole else "quotedNumber"))


def _value(each: Setting) -> Schema:
    one = _one_value(each)
    return {"anyOf": [one, {"type": "array", "items": one}]} if each.repeatable else one


def _one_value(each: Setting) -> Schema:
    if each.choices:
        return choice_schema(each.choices)
    if each.kind is dict:
        return {"type": ["object", "string", "null", *(["boolean"] if each.bare else [])]}
    if each.kind is bool:
        return or_variable(_defined("switch"))
    if each.kind in (int, float) and not each.read:
        return number_schema(
            each.kind is int,
            minimum=each.minimum,
            exclusiveMinimum=each.above,
            maximum=each.maximum,
        )
    return SCALAR


def _defined(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
