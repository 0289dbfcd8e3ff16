"""Builds a settings class from flags and variables, and turns a graph's keys into flags."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import BatonError
from baton.settings.schema import command_line
from baton.settings.schema.setting import (
    Setting,
    setting_for,
    settings_of,
    unsupported_flags_of,
    unsupported_for,
)
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.values import shown, to_path
from baton.settings.schema.yaml_file import place_of, spelling_of

S = TypeVar("S")


def parse(
    cls: type[S], argv: Sequence[str], environ: Mapping[str, str], prog: str | None = None
) -> S:
    """Build `cls` from its defaults, then the environment, then the flags."""
    given = command_line.split(cls, argv, prog)
    for unsupported in unsupported_flags_of(cls):
        for variable in filter(None, unsupported.flags.values()):
            unsupported.check(environ.get(variable, ""), variable)
    return cls(**{setting.name: _value(setting, given, environ) for setting in settings_of(cls)})


def fields_set(cls: type, argv: Sequence[str], environ: Mapping[str, str]) -> frozenset[str]:
    """The fields that a flag or a variable sets, even if to their default."""
    given = command_line.split(cls, argv)
    return frozenset(
        setting.name for setting in settings_of(cls) if _given_values(setting, given, environ)
    )


def to_argv(
    cls: type, args: Mapping[Any, Any], where: str = "args", folder: Path | None = None
) -> list[str]:
    """Check a graph's `args` and turn them into flags for `parse`.

    Errors name a key's line if `args` came from `read_yaml`, and otherwise `where`. A relative
    path that exists under `folder` is taken from there.
    """
    argv: list[str] = []
    for key in args:
        place, flag = place_of(args, key, where), f"--{key}"
        setting = setting_for(cls, flag)
        if setting is None:
            if not (unsupported := unsupported_for(cls, flag)):
                raise BatonError(f"{place}: unknown key {key!r}{suggestion(key, graph_keys(cls))}")
            unsupported.check(spelling_of(args, key), f"{place}: {key}")
            continue
        for text in _texts(setting, args, key, f"{place}: {key}"):
            setting.convert(text, f"{place}: {key}")
            # Path's own `exists` raises on a name that is too long.
            if setting.kind is Path and folder and os.path.exists(folder / to_path(text)):  # noqa: PTH110
                text = str((folder / to_path(text)).absolute())
            argv.append(f"{flag}={text}")
    return argv


def graph_keys(cls: type) -> list[str]:
    """The flags as a graph writes them."""
    return [
        flag[2:] for setting in settings_of(cls) if not setting.dotted for flag in setting.flags
    ]


def is_known(cls: type, key: object) -> bool:
    """Whether `to_argv` takes this key, or has a reason of its own to refuse it."""
    return bool(setting_for(cls, f"--{key}") or unsupported_for(cls, f"--{key}"))


def other_names(cls: type, key: object, keys: Iterable[object]) -> list[object]:
    """Those of `keys` that name the same setting as `key`, where either name is a borrowed one.

    Baton's own aliases may stand together, since one of them can set several settings.
    """
    setting = setting_for(cls, f"--{key}")
    if setting is None:
        return []

    def is_borrowed(name: object) -> bool:
        return f"--{str(name).removeprefix('no-')}" in setting.borrowed

    return [
        other
        for other in keys
        if other != key and f"--{other}" in setting.flags + setting.negations
        if is_borrowed(key) or is_borrowed(other)
    ]


def exported(settings: object) -> dict[str, str]:
    """The variables to set before Dynamo's runtime starts, which has no arguments for them."""
    return {
        setting.env[0]: str(value).lower() if setting.kind is bool else str(value)
        for setting in settings_of(type(settings))
        if setting.exported and (value := getattr(settings, setting.name)) is not None
    }


def _value(setting: Setting, given: list[tuple[str, str]], environ: Mapping[str, str]) -> Any:
    found = _given_values(setting, given, environ)
    if setting.dotted:
        return tuple(tuple(text.partition("=")[::2]) for text in found)
    if found:
        return tuple(found) if setting.repeatable else found[-1]
    return setting.default_from(environ) if setting.default_from else setting.default


def _given_values(
    setting: Setting, given: list[tuple[str, str]], environ: Mapping[str, str]
) -> list[Any]:
    return list(_from_flags(setting, given)) or _from_environment(setting, environ)


def _from_flags(setting: Setting, given: list[tuple[str, str]]) -> Iterator[Any]:
    for flag, text in given:
        if text and flag in setting.flags:
            yield setting.convert(text, flag)
        elif text and flag in setting.negations:
            yield not setting.convert(text, flag)


def _from_environment(setting: Setting, environ: Mapping[str, str]) -> list[Any]:
    for variable in setting.env:
        if text := environ.get(variable, "").strip():
            texts = text.replace(",", " ").split() if setting.repeatable else [text]
            return [setting.convert(text, variable) for text in texts]
    return []


def _texts(setting: Setting, args: Mapping[Any, Any], key: object, where: str) -> list[str]:
    value = args[key]
    if value is None or value == "":
        return ["null"] if setting.dotted else []
    if not isinstance(value, dict | list):
        return [spelling_of(args, key)]
    if setting.dotted or (setting.kind is dict and isinstance(value, dict)):
        return [json.dumps(value)]
    if setting.repeatable and isinstance(value, list):
        return [text for item in value for text in _item(item, where)]
    raise BatonError(f"{where}: expected a single value, got {shown(value)}")


def _item(value: object, where: str) -> list[str]:
    if isinstance(value, dict | list):
        raise BatonError(f"{where}: expected a list of single values, and found {shown(value)}")
    return [] if value is None else [str(value)]
