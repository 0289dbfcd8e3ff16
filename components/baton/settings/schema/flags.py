"""A setting is declared once. Its flag, variables, graph key and reference entry follow from that.

    @dataclass(frozen=True, kw_only=True)
    class Server:
        port: int = setting(8000, "The port.", env=("PORT",), minimum=0, maximum=65535)

A field is a bool, int, float, str, Path, dict (JSON) or Literal, optionally `| None`, or a tuple
of those for a flag that repeats. An empty value means unset, wherever it comes from.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import BatonError
from baton.settings.schema import command_line
from baton.settings.schema.setting import Setting, refusals_of, settings_of
from baton.settings.schema.spelling import suggestion
from baton.settings.schema.values import shown, to_path
from baton.settings.schema.yaml_file import place_of, spelling_of

S = TypeVar("S")


def parse(
    cls: type[S], argv: Sequence[str], environ: Mapping[str, str], prog: str | None = None
) -> S:
    """Build `cls` from its defaults, then the environment, then the flags."""
    given = command_line.split(cls, argv, prog)
    for refusal in refusals_of(cls):
        for variable in filter(None, refusal.flags.values()):
            refusal.check(environ.get(variable, ""), variable)
    return cls(**{each.name: _value(each, given, environ) for each in settings_of(cls)})


def stated(cls: type, argv: Sequence[str], environ: Mapping[str, str]) -> frozenset[str]:
    """The fields that a flag or a variable sets, even if to their default."""
    given = command_line.split(cls, argv)
    return frozenset(each.name for each in settings_of(cls) if _found(each, given, environ))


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
        each = _setting_for(cls, flag)
        if each is None:
            _check_refused(cls, args, key, place)
            continue
        for text in _texts(each, args, key, f"{place}: {key}"):
            each.convert(text, f"{place}: {key}")
            # Path's own `exists` raises on a name that is too long.
            if each.kind is Path and folder and os.path.exists(folder / to_path(text)):  # noqa: PTH110
                text = str((folder / to_path(text)).absolute())
            argv.append(f"{flag}={text}")
    return argv


def graph_keys(cls: type) -> list[str]:
    """The flags as a graph writes them."""
    return [flag[2:] for each in settings_of(cls) if not each.dotted for flag in each.flags]


def is_known(cls: type, key: object) -> bool:
    """Whether `to_argv` takes this key, or has a reason of its own to refuse it."""
    flag = f"--{key}"
    return bool(_setting_for(cls, flag)) or any(flag in each.flags for each in refusals_of(cls))


def exported(settings: object) -> dict[str, str]:
    """The variables to set before Dynamo's runtime starts: it reads these no other way."""
    return {
        each.env[0]: str(value).lower() if each.kind is bool else str(value)
        for each in settings_of(type(settings))
        if each.exported and (value := getattr(settings, each.name)) is not None
    }


def _value(each: Setting, given: list[tuple[str, str]], environ: Mapping[str, str]) -> Any:
    found = _found(each, given, environ)
    if each.dotted:
        return tuple(tuple(text.partition("=")[::2]) for text in found)
    if found:
        return tuple(found) if each.repeatable else found[-1]
    return each.default_from(environ) if each.default_from else each.default


def _found(each: Setting, given: list[tuple[str, str]], environ: Mapping[str, str]) -> list[Any]:
    return list(_from_flags(each, given)) or _from_environment(each, environ)


def _from_flags(each: Setting, given: list[tuple[str, str]]) -> Iterator[Any]:
    for flag, text in given:
        if text and flag in each.flags:
            yield each.convert(text, flag)
        elif text and flag in each.negations:
            yield not each.convert(text, flag)


def _from_environment(each: Setting, environ: Mapping[str, str]) -> list[Any]:
    for variable in each.env:
        if text := environ.get(variable, "").strip():
            texts = text.replace(",", " ").split() if each.repeatable else [text]
            return [each.convert(text, variable) for text in texts]
    return []


def _setting_for(cls: type, flag: str) -> Setting | None:
    for each in settings_of(cls):
        if flag.startswith(f"{each.flag}.") if each.dotted else flag in each.flags + each.negations:
            return each
    return None


def _check_refused(cls: type, args: Mapping[Any, Any], key: object, place: str) -> None:
    for refusal in refusals_of(cls):
        if f"--{key}" in refusal.flags:
            return refusal.check(spelling_of(args, key), f"{place}: {key}")
    raise BatonError(f"{place}: unknown key {key!r}{suggestion(key, graph_keys(cls))}")


def _texts(each: Setting, args: Mapping[Any, Any], key: object, where: str) -> list[str]:
    value = args[key]
    if value is None or value == "":
        return ["null"] if each.dotted else []
    if not isinstance(value, dict | list):
        return [spelling_of(args, key)]
    if each.dotted or (each.kind is dict and isinstance(value, dict)):
        return [json.dumps(value)]
    if each.repeatable and isinstance(value, list):
        return [text for item in value for text in _item(item, where)]
    raise BatonError(f"{where}: expected a single value, got {shown(value)}")


def _item(value: object, where: str) -> list[str]:
    if isinstance(value, dict | list):
        raise BatonError(f"{where}: expected a list of single values, and found {shown(value)}")
    return [] if value is None else [str(value)]
