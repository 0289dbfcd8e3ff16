"""Classes built from the chosen release's listing."""

import dataclasses
import enum
import os
import typing
from pathlib import Path

import pydantic

VERSION = os.environ.get("FAKE_TRTLLM_RELEASE", "1.3.0rc29")
LEGACY = VERSION == "1.2.1"
LOG_LEVEL = os.environ.get("TLLM_LOG_LEVEL", "error")  # read once, on import
SENDS_TELEMETRY = not LEGACY and os.environ.get("TRTLLM_NO_USAGE_STATS") != "1"
REQUIRED = object()

_known = {name: getattr(typing, name) for name in ("Optional", "Union", "Literal", "List", "Dict")}
_known |= {kind.__name__: kind for kind in (int, float, str, bool, bytes, dict, list, Path)}
_known |= {"PositiveInt": pydantic.PositiveInt, "NonNegativeInt": pydantic.NonNegativeInt}


def _read_listing():
    sections = {}
    for line in Path(__file__).with_name(f"{VERSION}.txt").read_text().splitlines()[1:]:
        if line.startswith("["):
            section = sections[line.strip("[]")] = {}
        else:
            name, _, declaration = line.partition(": ")
            section[name] = declaration.partition(" = ")[::2]
    return sections


_LISTING = _read_listing()


def _evaluate(source, otherwise):
    try:
        return eval(source, {"__builtins__": {}}, _known)
    except NameError:  # a class that the listing names without describing it
        return otherwise


def declared(name):
    """(name, type, default) of each field or parameter."""
    return [
        (field, _evaluate(kind, typing.Any), _evaluate(default, None) if default else REQUIRED)
        for field, (kind, default) in _LISTING[name].items()
    ]


def describe(name, kind):
    _known[name] = kind


def enumeration(name):
    if name in _LISTING:
        _known[name] = enum.StrEnum(name, {member: value for member, _, value in declared(name)})
    return _known.get(name)


def config(name, *aliases):
    fields = {
        field: (kind, ... if default is REQUIRED else default)
        for field, kind, default in declared(name)
    }
    model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
    _known.update(dict.fromkeys((name, *aliases), model))
    return model


def record(name, kw_only=True, **methods):
    fields = [(field, kind, _field(default)) for field, kind, default in declared(name)]
    return dataclasses.make_dataclass(name, fields, namespace=methods, kw_only=kw_only, slots=True)


def _field(default):
    if default is REQUIRED:
        return dataclasses.field()
    if isinstance(default, list):
        return dataclasses.field(default_factory=list)
    return dataclasses.field(default=default)
