"""A setting is declared once. Its flag, variables, graph key and reference entry follow from that.

    @dataclass(frozen=True, kw_only=True)
    class Server:
        port: int = setting(8000, "The port.", env=("PORT",), minimum=0, maximum=65535)

A field is a bool, int, float, str, Path, dict (JSON) or Literal, optionally `| None`, or a tuple
of those for a flag that repeats. An empty value means unset, wherever it comes from.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from baton.errors import BatonError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_PLACEHOLDERS = {bool: "", int: "N", float: "X", str: "TEXT", Path: "PATH", dict: "JSON"}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The declaration of a field. `name`, `kind` and `repeatable` come from the field itself."""

    default: Any
    help: str
    group: str = "Options"  # the heading in `--help` and in the reference
    aliases: tuple[str, ...] = ()  # one that several settings share sets them all
    borrowed: tuple[str, ...] = ()  # the flags of vLLM and SGLang whose values mean the same
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)  # their value: ours
    env: tuple[str, ...] = ()  # the first that is set wins
    choices: tuple[str, ...] = ()  # a `Literal` annotation fills these in
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)  # value: reason
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None
    metavar: str | None = None
    read: Callable[[str], Any] | None = None  # replaces the reader of the field's type
    const: str | None = None  # the value of the flag when none follows it
    default_from: Callable[[Mapping[str, str]], Any] | None = None  # given the environment
    exported: bool = False  # Dynamo's runtime reads it from the first of `env`
    must_exist: bool = False  # a file, which a worker looks for on its own host
    dotted: bool = False  # written as `--name.key VALUE`; the field holds (key, value) pairs
    builtin_option: str | None = None  # the field of `BuiltinOptions`, if its name is another
    name: str = ""
    kind: type = str
    repeatable: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.flag, *self.aliases, *self.borrowed)

    @property
    def negations(self) -> tuple[str, ...]:
        return tuple(f"--no-{flag[2:]}" for flag in self.flags) if self.kind is bool else ()

    @property
    def placeholder(self) -> str:
        return self.metavar or "|".join(self.choices) or _PLACEHOLDERS[self.kind]

    @property
    def limits(self) -> str:
        bounds = {"at least": self.minimum, "above": self.above, "at most": self.maximum}
        return " and ".join(f"{word} {n}" for word, n in bounds.items() if n is not None)

    @functools.cached_property
    def adapter(self) -> "TypeAdapter[Any]":
        # Imported here and below, so that `baton --help` does not wait for pydantic.
        from baton.settings.schema.validators import flag_adapter

        return flag_adapter(self)

    def convert(self, given: str | float, where: str) -> Any:
        """The typed and checked value of what the user gave at `where`."""
        from baton.settings.schema.validators import reason

        if given in self.refused:
            raise BatonError(f"{where}: {given!r} is not supported: {self.refused[str(given)]}")
        try:
            value = self.adapter.validate_python(given)
        except ValueError as error:
            raise BatonError(f"{where}: {reason(error)}") from None
        return self.synonyms.get(value, value) if self.synonyms else value


@dataclass(frozen=True)
class UnsupportedFlags:
    """Flags that a user may know from elsewhere, and the reason why they do not work here.

    A settings class lists its own in a class variable named `unsupported_flags`.
    """

    reason: str
    flags: Mapping[str, str | None]  # each with its environment variable
    harmless: tuple[str, ...] = ()  # values that ask for nothing, and so pass

    def check(self, text: str, where: str) -> None:
        if text.strip().lower() not in ("", *self.harmless):
            raise BatonError(f"{where} is not supported: {self.reason}")


def setting(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of a frozen dataclass. `details` are the fields of `Setting`."""
    declared = Setting(default=default, help=help, **details)
    return dataclasses.field(default=default, metadata={"setting": declared})


def settings_of(cls: type) -> tuple[Setting, ...]:
    return _bound_settings(cls)


@functools.cache
def _bound_settings(cls: type) -> tuple[Setting, ...]:
    annotations = typing.get_type_hints(cls)
    return tuple(
        _bind(field.metadata["setting"], field.name, annotations[field.name])
        for field in dataclasses.fields(cls)
    )


def setting_for(cls: type, flag: str) -> Setting | None:
    for setting in settings_of(cls):
        if setting.dotted and flag.startswith(f"{setting.flag}."):
            return setting
        if not setting.dotted and flag in setting.flags + setting.negations:
            return setting
    return None


def unsupported_flags_of(cls: type) -> tuple[UnsupportedFlags, ...]:
    return getattr(cls, "unsupported_flags", ())


def unsupported_for(cls: type, flag: str) -> UnsupportedFlags | None:
    return next((group for group in unsupported_flags_of(cls) if flag in group.flags), None)


def _bind(declared: Setting, name: str, annotation: Any) -> Setting:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    repeatable = typing.get_origin(annotation) is tuple
    if repeatable:
        annotation = str if declared.dotted else typing.get_args(annotation)[0]
    choices = declared.choices
    if typing.get_origin(annotation) is Literal:
        annotation, choices = str, typing.get_args(annotation)
    kind = typing.get_origin(annotation) or annotation
    const = "true" if kind is bool else declared.const
    return dataclasses.replace(
        declared, name=name, kind=kind, repeatable=repeatable, choices=choices, const=const
    )
