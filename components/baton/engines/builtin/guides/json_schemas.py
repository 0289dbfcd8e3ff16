"""Rewrites what pydantic puts in a JSON schema, and llguidance cannot follow, as what it can. Pure.

Apart from `uniqueItems` and formats that only annotate, whatever fits the result fits the original.
Anything malformed is left for llguidance to name.
"""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_HEX = "[0-9a-f]"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5].*"
# llguidance follows these formats, but allows what Python's types lack, such as leap seconds.
_NARROWED_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}.{_TIME}",
    "duration": "P([0-9]{0,5}[A-Z]|[0-9]{1,9}S)*",
}
_FOLLOWED_FORMATS = (*_NARROWED_FORMATS, "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_OTHER_FORMATS = {
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
_KEY_FORMATS = {"date": _DATE, "uuid": _UUID % "[1-8]"}
_HTTP_URL_LENGTH = 2083  # nothing else in its schema tells `HttpUrl` from any other URI
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = rf"(([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)*[A-Za-z][A-Za-z0-9]*|({_BYTE}\.){{3}}{_BYTE})"
_PORT = "([1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_HTTP_URL = f"https?://{_HOST}(:{_PORT})?([/?#].*)?"
_DECIMAL_PREFIX = "^(?!^[-+.]*$)[+-]?0*"
_MAX_DIGITS = 15  # a JSON number with more is rounded by most parsers
_MAX_PLACES = 10  # llguidance takes no smaller `multipleOf`
_COMPOSING = {"$ref", "anyOf", "oneOf"}


def make_followable(root: Any) -> None:
    """Edit a parsed schema in place."""
    schemas = list(_walk(root))
    # Another part may add keys to an object, or point into a union.
    is_composed = any(
        "allOf" in each or (each.keys() & _COMPOSING and each.keys() & {"properties", "required"})
        for each in schemas
    )
    has_pointers = any("/oneOf/" in _as(str, each.get("$ref")) for each in schemas)
    for schema in schemas:
        if not has_pointers:
            _rewrite_tagged_union(schema, root)
        if not is_composed:
            _rewrite_keys(schema, root)
        _rewrite_decimal(schema)
        _rewrite_format(schema)
        schema.pop("uniqueItems", None)  # no grammar can hold it, and a set drops what repeats


def _walk(root: Any) -> Iterator[Schema]:
    """Only schemas, so that a property or a default with a keyword's name stays as it is."""
    pending = [root]
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        yield schema
        pending += (schema.get(key) for key in ("items", "additionalProperties"))
        for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            pending += _as(list, schema.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            pending += _as(dict, schema.get(key)).values()


def _as(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind()


def _resolved(schema: Any, root: Schema) -> Schema:
    reference = _as(str, _as(dict, schema).get("$ref"))
    if found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", reference):
        schema = _as(dict, root.get(found[1])).get(found[2])
    return schema if isinstance(schema, dict) else {}


def _rewrite_tagged_union(union: Schema, root: Schema) -> None:
    """A tag with a default is optional in the schema, though nothing can be parsed without it.

    Once each model needs a tag of its own, no value fits two of them, so `anyOf` says the same.
    """
    tag = _as(str, _as(dict, union.get("discriminator")).get("propertyName"))
    if not tag or "oneOf" not in union or "anyOf" in union:
        return
    models, branches = [], list(_as(list, union["oneOf"]))
    while branches:
        if inner := _as(list, _as(dict, branch := branches.pop()).get("oneOf")):
            branches += inner
        else:
            models.append(_resolved(branch, root))
    seen: set[str] = set()
    for model in models:
        if not (values := _tag_values(model, tag, root)) or values & seen:
            return
        seen |= values
    for model in models:
        if tag not in (required := _as(list, model.get("required"))):
            model["required"] = [*required, tag]
    union["anyOf"] = union.pop("oneOf")
    del union["discriminator"]


def _tag_values(model: Schema, tag: str, root: Schema) -> set[str]:
    field = _resolved(_as(dict, model.get("properties")).get(tag), root)
    return set(map(repr, [field["const"]] if "const" in field else _as(list, field.get("enum"))))


def _rewrite_decimal(schema: Schema) -> None:
    """Its pattern looks ahead. Where it may be a number too, only that form has its bounds."""
    match schema:
        case {"anyOf": [{"type": "number"} as number, {"pattern": str(pattern)}, *others]}:
            if shapes := _decimal_shapes(pattern):
                schema["anyOf"] = [*(_bounded(number, *shape) for shape in shapes), *others]
        case {"pattern": str(pattern)}:
            if shapes := _decimal_shapes(pattern):
                schema["pattern"] = f"^-?({'|'.join(_digits(*shape) for shape in shapes)})$"


def _decimal_shapes(pattern: str) -> list[tuple[int, int | None]]:
    """The most digits before and after the point, in each way to divide them. None is any."""
    if not pattern.startswith(_DECIMAL_PREFIX):
        return []
    match [min(int(most), _MAX_DIGITS) for most in re.findall(r"\\d\{0,(\d{1,9})\}", pattern)]:
        case [_, whole, places]:
            return [(whole, min(places, _MAX_PLACES))]
        case [digits] if "(?=" in pattern:
            return [(digits - places, places) for places in range(min(digits, _MAX_PLACES) + 1)]
        case [places]:
            return [(_MAX_DIGITS, min(places, _MAX_PLACES))]
    return [(_MAX_DIGITS, None)]


def _bounded(number: Schema, whole: int, places: int | None) -> Schema:
    limits = {"type": "number", "exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}
    if places is not None and "multipleOf" not in number:
        limits["multipleOf"] = 1 / 10**places
    return {"allOf": [number, limits]}


def _digits(whole: int, places: int | None) -> str:
    before = "0" if whole == 0 else f"[0-9]{{1,{whole}}}"
    return before if places == 0 else rf"{before}(\.[0-9]{{1,{places or _MAX_DIGITS}}})?"


def _rewrite_keys(schema: Schema, root: Schema) -> None:
    """A dictionary whose keys have a type."""
    if "properties" in schema or "required" in schema:
        return
    if "patternProperties" in schema:
        if schema["patternProperties"] and schema.get("type") == "object":
            schema.setdefault("additionalProperties", False)
        return
    names = _resolved(schema.get("propertyNames"), root)
    names = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    values = schema.get("additionalProperties", True)
    if names.keys() == {"enum"}:
        choices = "|".join(re.escape(str(name)) for name in _as(list, names["enum"]))
        schema["patternProperties"] = {f"^({choices})$": values}
    elif names.keys() == {"format"} and (pattern := _KEY_FORMATS.get(str(names["format"]))):
        schema["patternProperties"] = {f"^{pattern}$": values}
    elif names and names.keys() <= {"minLength", "maxLength"}:
        lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        schema["patternProperties"] = {f"^.{{{lengths}}}$": values}
    else:
        return
    del schema["propertyNames"]
    schema["additionalProperties"] = False


def _rewrite_format(schema: Schema) -> None:
    if not isinstance(name := schema.get("format"), str):
        return
    pattern = _NARROWED_FORMATS.get(name) or _OTHER_FORMATS.get(name)
    if name == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH:
        name, pattern = "", _HTTP_URL
    if pattern:
        schema.setdefault("pattern", f"^{pattern}$")
    if name == "ipvanyaddress":
        schema.setdefault("anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])
    if name not in _FOLLOWED_FORMATS:
        del schema["format"]
