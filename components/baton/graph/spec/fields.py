"""The pydantic base class and fields in which `schema.py` declares a graph's keys.

Each validator is given an `Item`, which knows its line. A mistake is added to the `Problems` that
are the validation's context, and the key gets its default, so that one run reports them all.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

import pydantic
from pydantic import BeforeValidator, WrapValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from baton.errors import BatonError
from baton.graph.spec.graph import Secret
from baton.graph.spec.json_schema import complete_schema
from baton.graph.spec.problems import Problems
from baton.settings.schema import validators
from baton.settings.schema.flags import graph_keys, is_known, other_names, to_argv
from baton.settings.schema.setting import unsupported_for
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.values import shown, to_int
from baton.settings.schema.yaml_file import Section, place_of, spelling_of

_OFF = ("off", "false", "no")  # YAML reads these as False, but `--set` and variables give text


class Item(NamedTuple):
    """One key of a section of the file."""

    section: Section
    key: Any

    @property
    def value(self) -> Any:
        return self.section[self.key]

    @property
    def place(self) -> str:
        return place_of(self.section, self.key, "")


class Keys(pydantic.BaseModel):
    """A section with fixed keys, and perhaps the flags of a settings class beside them."""

    model_config = pydantic.ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), json_schema_extra=complete_schema
    )
    settings: ClassVar[type | None] = None
    set_elsewhere: ClassVar[Mapping[str, str]] = {}  # flag: what sets it instead
    short_form: ClassVar[str | None] = None  # the key that a value in place of the section sets
    other_keys: ClassVar[str] = ""  # ends the list of keys in an error

    # It holds the flags, and knows the lines of all the keys.
    section: SkipJsonSchema[pydantic.InstanceOf[Section]] = Section("")

    @classmethod
    def read(cls, document: Section, problems: Problems) -> Self:
        known = len(problems)
        keys = cls.model_validate(Item(_section({"": document}, ""), ""), context=problems)
        problems.sort_by_line(start=known)
        return keys

    @classmethod
    def own_keys(cls) -> dict[str, Any]:
        """Each key as it is written, with its type."""
        fields = (field for name, field in cls.model_fields.items() if name != "section")
        return {str(field.alias): field.annotation for field in fields}

    def argv(self, folder: Path) -> tuple[str, ...]:
        assert self.settings
        return tuple(to_argv(self.settings, self.section, folder=folder))

    @model_validator(mode="before")
    @classmethod
    def _split_off_flags(cls, item: Item, info: Any) -> dict[str, Any]:
        problems: Problems = info.context
        written = _section({}, item.place)
        if isinstance(item.value, Section):
            written = item.value
        elif item.value not in (None, "") and cls.short_form:
            written = _section({cls.short_form: item.value}, item.place)
        elif item.value not in (None, ""):
            problems.add(item.section, item.key, _not_a_section(item.value))
        own, flags = cls.own_keys(), written.only(())
        flags.place = item.place
        for key in written:
            if key not in own:
                with problems.noted():
                    cls._check_flag(Item(written, key))
                    cls._check_one_name(Item(written, key), flags)
                    flags[key] = written[key]
        return {key: Item(written, key) for key in own if key in written} | {"section": flags}

    @classmethod
    def _check_flag(cls, item: Item) -> None:
        key, place = item.key, item.place
        if instead := cls.set_elsewhere.get(key):
            raise BatonError(f"{place}: {key}: this cannot be set here; use {instead}")
        if not cls.settings or not is_known(cls.settings, key):
            raise BatonError(f"{place}: unknown key {key!r}{cls._hint(key)}")
        if "\0" in "".join(to_argv(cls.settings, item.section.only([key]))):
            raise BatonError(f"{place}: {key}: a value cannot hold a NUL character")

    @classmethod
    def _check_one_name(cls, item: Item, earlier: Section) -> None:
        assert cls.settings
        if others := other_names(cls.settings, item.key, earlier):
            raise BatonError(f"{item.place}: {item.key} and {others[0]} are one setting; keep one")

    @classmethod
    def _hint(cls, unknown: object) -> str:
        own = cls.own_keys()
        if cls.settings:
            if refused := unsupported_for(cls.settings, f"--{unknown}".replace("_", "-")):
                return f"; {refused.reason}"
            near = suggestion(unknown, [*own, *graph_keys(cls.settings)], cutoff=0.7)
            return near or "; docs/reference/flags.md lists the flags"
        if near := suggestion(unknown, own, cutoff=0.75):
            return near
        for key, annotation in own.items():
            for member in (annotation, *get_args(annotation)):
                settings = getattr(member, "settings", None)
                if settings and unknown in graph_keys(settings):
                    return f"; it belongs under `{key}`"
        listed = f"; the keys here are {', '.join(own)}{cls.other_keys}"
        return suggestion(unknown, own, cutoff=0.6) or listed


def _field(default: Any, help: str, *checks: Any, **constraints: Any) -> Any:
    """The checks run last to first, and then the type and the constraints are checked."""
    declared = pydantic.Field(default, description=help, **constraints)
    declared.metadata += [*checks, _or_default(default)]
    return declared


def text(help: str, pattern: str | None = None, expected: str = "") -> Any:
    """`expected` is the pattern in words."""

    def read(item: Item) -> str:
        written = _spelling(item)
        if pattern and not re.fullmatch(pattern, written):
            raise ValueError(f"expected {expected}, got {written!r}")
        return written

    schema = {"pattern": f"{validators.EMPTY_OR_VARIABLE}|^({pattern})$"} if pattern else None
    return _field(None, help, BeforeValidator(read), json_schema_extra=schema)


def secret(help: str) -> Any:
    return _field(None, help, *_MAY_BE_SECRET)


def choice(default: str | None, help: str, literal: Any) -> Any:
    return _field(
        default, help, validators.choice_message(get_args(literal)), BeforeValidator(_spelling)
    )


def number(
    default: int | None, help: str, minimum: int, maximum: int, read: Callable[..., float] = to_int
) -> Any:
    message = validators.with_message(
        lambda value: f"expected {minimum} to {maximum}, got {value:g}"
    )
    reader = BeforeValidator(lambda item: read(item.value))
    return _field(default, help, message, reader, ge=minimum, le=maximum)


def words(help: str, split: Callable[[str], list[str]] = re.compile(r"[^,\s]+").findall) -> Any:
    """A list. One text, which is all that `--set` and a variable can give, is split."""

    def read(item: Item) -> list[str]:
        if isinstance(item.value, list):
            return [_single(word, str(word)) for word in item.value if word not in (None, "")]
        return split(_spelling(item))

    return _field(None, help, BeforeValidator(read))


def named(help: str, pattern: str, rule: str, takes_list: bool = False) -> Any:
    """Values under names that the user chooses. `rule` is the error for a name off the pattern."""

    def read(item: Item, info: Any) -> dict[str, Item]:
        section = item.value
        if takes_list and isinstance(section, list):
            section = _section({_single(name, str(name)): None for name in section}, item.place)
        if not isinstance(section, Section):
            raise ValueError(_not_a_section(section))
        items = {}
        for name in section:
            if re.fullmatch(pattern, str(name)):
                items[str(name)] = Item(section, name)
            else:
                info.context.add(section, name, rule)
        return items

    name = {"type": "string", "pattern": f"^({pattern})$"}
    schema = {"type": ["object", "null"], "propertyNames": name}
    if takes_list:
        schema |= {"type": ["object", "null", "array"], "items": name}
    return _field({}, help, BeforeValidator(read), json_schema_extra=schema)


def section_or_off(help: str) -> Any:
    """A section, or None where the file says `off` in its place."""

    def validate(item: Item, handler: Callable[[Item], Any]) -> Any:
        is_off = item.value is False or str(item.value).lower() in _OFF
        return None if is_off else handler(item)

    def add_off(schema: dict[str, Any]) -> None:
        section = {"$ref": schema.pop("$ref")}
        schema["anyOf"] = [section, *validators.choice_schema([False, *_OFF])["anyOf"]]

    declared = pydantic.Field(None, description=help, json_schema_extra=add_off)
    declared.metadata.append(WrapValidator(validate))
    return declared


def _or_default(default: Any) -> WrapValidator:
    """An empty value stands for the default, and so does a wrong one once it is noted."""

    def validate(item: Item, handler: Callable[[Item], Any], info: Any) -> Any:
        try:
            return default if item.value in (None, "") else handler(item)
        except pydantic.ValidationError as error:
            info.context.add(item.section, item.key, validators.reason(error))
            return default

    return WrapValidator(validate)


def _spelling(item: Item) -> str:
    return _single(item.value, spelling_of(item.section, item.key))


def _text_or_secret(item: Item) -> str | Secret:
    if isinstance(item.value, Secret):
        _single(item.value.value, item.value.value or "")
        return item.value
    return _spelling(item)


def _single(value: object, text: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"expected a single value, got {shown(value)}")
    if "\0" in text:
        raise ValueError("a value cannot hold a NUL character")
    return text


def _not_a_section(value: object) -> str:
    return f"expected 'key: value' lines, got {shown(value)}"


def _section(values: Mapping[Any, Any], place: str) -> Section:
    section = Section(place)
    section |= values
    return section


_MAY_BE_SECRET = (pydantic.PlainValidator(_text_or_secret), validators.ANY_SCALAR)
Environment = dict[str, Annotated[Any, *_MAY_BE_SECRET, _or_default("")]]
