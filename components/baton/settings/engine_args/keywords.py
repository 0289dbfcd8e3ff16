"""The keywords that TensorRT-LLM's `LLM` takes, and the check of an entry against them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.settings.engine_args.entries import Entry, KeyPath, dotted
from baton.settings.schema import values
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.yaml_file import read_yaml

# A section maps each key to another section, or to its alternatives, as in `int|null`.
Keywords = dict[str, Any]

_SCALARS: dict[str, Callable[[object], Any]] = {
    "int": values.to_int,
    "float": values.to_float,
    "bool": values.to_bool,
}
_IN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "int[]": "a list of whole numbers",
    "float[]": "a list of numbers",
}


def load_keywords(installed: Keywords | None) -> Keywords:
    return _listing() if installed is None else _overruled(_listing(), installed)


@functools.cache
def _listing() -> Keywords:
    return read_yaml(Path(__file__).with_name("trtllm_listing.yaml"))


def _overruled(listing: Keywords, installed: Keywords) -> Keywords:
    """The installed keys and types. Only sections that the listing describes are looked into."""
    result: Keywords = {}
    for key, found in installed.items():
        listed = listing.get(key)
        if isinstance(found, dict):
            result[key] = _overruled(listed, found) if isinstance(listed, dict) else "any"
        elif found == "any" and (isinstance(listed, dict) or listed in ("str", "str|null")):
            result[key] = listed  # a union with Python objects, which no file can hold
        else:
            result[key] = found
    return result


def accepts(keywords: Keywords, path: KeyPath, word: str | None = None) -> bool:
    """Whether the key exists and, if `word` is given, takes that literal value."""
    rule, depth = _descend(keywords, path)
    if depth < len(path) or word is None:
        return depth == len(path) or rule == "any"
    return word in rule.split("|")


def check(entry: Entry, keywords: Keywords) -> Entry:
    """The entry with its value in the type that TensorRT-LLM expects."""
    rule, depth = _descend(keywords, entry.path)
    if rule == "any":
        return entry
    if depth < len(entry.path):
        raise BatonError(_unknown_key(entry, rule, depth, keywords))
    if isinstance(rule, dict):
        return _section(entry)
    for alternative in rule.split("|"):
        try:
            return replace(entry, value=_convert(entry, alternative))
        except ValueError:
            continue
    expected = " or ".join(_IN_WORDS.get(word, word) for word in rule.split("|"))
    raise BatonError(f"{entry.where}: expected {expected}, got {values.shown(entry.value)}")


def _descend(keywords: Keywords, path: KeyPath) -> tuple[Any, int]:
    """The rule of the longest known start of `path`, and the length of that start."""
    rule: Any = keywords
    for depth, key in enumerate(path):
        if not isinstance(rule, dict) or key not in rule:
            return rule, depth
        rule = rule[key]
    return rule, len(path)


def _section(entry: Entry) -> Entry:
    if entry.value not in (None, {}):
        got = values.shown(entry.value)
        raise BatonError(f"{entry.where}: expected a section of 'key: value' lines, got {got}")
    # Null turns CUDA graphs off. Any other bare heading is one whose lines were commented out.
    return entry if entry.key == "cuda_graph_config" else replace(entry, value={})


def _convert(entry: Entry, alternative: str) -> Any:
    value = entry.value
    if alternative.endswith("[]") and isinstance(value, list):
        return [_SCALARS[alternative[:-2]](item) for item in value]
    if alternative == "null" and value in (None, "", "None"):
        return None
    if value is not None and not isinstance(value, dict | list):
        if alternative in _SCALARS:
            return _SCALARS[alternative](value)
        if alternative == "str":
            return entry.spelling
        if alternative != "null" and str(value).strip().lower() == alternative.lower():
            return alternative
    raise ValueError


def _unknown_key(entry: Entry, rule: Any, depth: int, keywords: Keywords) -> str:
    parent, key = dotted(entry.path[:depth]), entry.path[depth]
    if not isinstance(rule, dict):
        return f"{entry.places[depth - 1]}: {parent}: expected a single value, got a section"
    message = f"{entry.places[depth]}: unknown key {key!r}" + (f" in {parent}" if parent else "")
    if depth and key in keywords:
        return f"{message}; it belongs at the top level"
    for name, section in keywords.items():
        if isinstance(section, dict) and key in section:
            return f"{message}; it belongs under {name}"
    return message + suggestion(key, rule)
