"""The kinds of value in a graph that have keys of their own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.graph.spec.kinds import Kind, single
from baton.graph.spec.problems import Problems
from baton.settings.schema.flags import graph_keys, is_known, to_argv
from baton.settings.schema.json_schema import Schema, flags_schema
from baton.settings.schema.spelling import suggestion
from baton.settings.schema.values import shown
from baton.settings.schema.yaml_file import Section, place_of


@dataclass(frozen=True)
class Record(Kind):
    """Fixed keys, and perhaps the flags of a settings class. The result has those with a value."""

    keys: Mapping[str, Kind] = field(default_factory=dict)
    flags: type | None = None
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # flag: what sets it instead
    required: Mapping[str, str] = field(default_factory=dict)  # key: the error without it
    short: str | None = None  # the key that a value in place of the whole record sets
    also: str = ""  # ends the list of keys in an error

    def read(self, parent: Section, key: Any, problems: Problems) -> Section | None:
        if key in parent and parent[key] in (None, ""):  # a heading with nothing below it
            return self._read(_holding(key, Section(""), place_of(parent, key, "")), key, problems)
        values: Section | None = super().read(parent, key, problems)
        return values

    def read_keys(self, section: Section, problems: Problems) -> Section:
        values = section.only(())
        for name in section:
            with problems.noted():
                value = self._read_key(section, name, problems)
                if value is not None or name not in self.keys:  # a dotted flag may be set to null
                    values[name] = value
        return values

    def argv(self, values: Section, folder: Path) -> tuple[str, ...]:
        """The flags among what `read` gave."""
        assert self.flags
        return tuple(to_argv(self.flags, values.only(set(values) - set(self.keys)), folder=folder))

    def _read(self, parent: Section, key: Any, problems: Problems) -> Section:
        place, section = place_of(parent, key, ""), parent[key]
        if self.short and not isinstance(section, Section):
            section = _holding(self.short, section, place)
        known = len(problems)
        values = self.read_keys(_section(section), problems)
        values.place = place
        for name, problem in self.required.items():
            if name not in values and len(problems) == known:
                problems.add(parent, key, problem)
        return values

    def _read_key(self, section: Section, name: Any, problems: Problems) -> Any:
        if name in self.keys:
            return self.keys[name].read(section, name, problems)
        place = section.places[name]
        if name in self.elsewhere:
            raise BatonError(
                f"{place}: {name}: this cannot be set here; use {self.elsewhere[name]}"
            )
        if not self.flags or not is_known(self.flags, name):
            raise BatonError(f"{place}: unknown key {name!r}{self._hint(name)}")
        if "\0" in "".join(to_argv(self.flags, section.only([name]))):
            raise BatonError(f"{place}: {name}: a value cannot hold a NUL character")
        return section[name]

    def _hint(self, name: object) -> str:
        if self.flags:
            return suggestion(name, [*self.keys, *graph_keys(self.flags)])
        if near := suggestion(name, self.keys, cutoff=0.75):
            return near
        for key, kind in self.keys.items():
            if isinstance(kind, Record) and kind.flags and name in graph_keys(kind.flags):
                return f"; it belongs under `{key}`"
        listed = f"; the keys here are {', '.join(self.keys)}{self.also}"
        return suggestion(name, self.keys, cutoff=0.6) or listed

    def _schema(self) -> Schema:
        record = flags_schema(self.flags) if self.flags else {"properties": {}}
        kept = record["properties"]
        record |= {
            "type": "object" if self.required else ["object", "null"],
            "properties": {name: kept[name] for name in kept if name not in self.elsewhere}
            | {name: kind.schema() for name, kind in self.keys.items()},
            "additionalProperties": False,
        }
        if self.required:
            record["required"] = list(self.required)
        return {"anyOf": [record, self.keys[self.short].schema()]} if self.short else record


@dataclass(frozen=True)
class Named(Kind):
    """Values of one kind, under names that the user chooses."""

    each: Kind
    pattern: str
    rule: str  # the error for a name that does not match
    bare_names: bool = False  # a list of names will do

    def _read(self, parent: Section, key: Any, problems: Problems) -> Section:
        place, section = place_of(parent, key, ""), parent[key]
        if self.bare_names and isinstance(section, list):
            names, section = [single(name, str(name)) for name in section], Section(place)
            section |= dict.fromkeys(names)
        values = Section(place)
        for name in _section(section):
            if not re.fullmatch(self.pattern, str(name)):
                problems.add(section, name, self.rule)
                continue
            values[str(name)] = self.each.read(section, name, problems)
            values.places[str(name)] = place_of(section, name, "")
        return values

    def _schema(self) -> Schema:
        name = {"pattern": f"^({self.pattern})$"}
        named = {
            "type": ["object", "null"],
            "propertyNames": name,
            "additionalProperties": self.each.schema(),
        }
        listed = {"type": "array", "items": {"type": "string"} | name}
        return {"anyOf": [named, listed]} if self.bare_names else named


def _section(value: object) -> Section:
    if not isinstance(value, Section):
        raise ValueError(f"expected 'key: value' lines, got {shown(value)}")
    return value


def _holding(key: Any, value: object, place: str) -> Section:
    section = Section(place)
    section[key], section.places[key] = value, place
    return section
