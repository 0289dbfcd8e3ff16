"""Engine arguments as a flat list. Applying such lists in order is the deep merge."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from baton.settings.schema.yaml_file import place_of, spelling_of

KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Entry:
    """One value that has no keys below it. `places` says where each key of `path` was written."""

    path: KeyPath
    value: Any
    places: tuple[str, ...]
    spelling: str = ""

    @property
    def key(self) -> str:
        return dotted(self.path)

    @property
    def where(self) -> str:
        return f"{self.places[-1]}: {self.key}"

    def moved(self, path: KeyPath) -> "Entry":
        return replace(self, path=path, places=self.places[-1:] * len(path))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(
    mapping: Mapping[Any, Any], source: str, path: KeyPath = (), places: tuple[str, ...] = ()
) -> Iterator[Entry]:
    for key, value in mapping.items():
        key_path, key_places = (*path, key), (*places, place_of(mapping, key, source))
        if isinstance(value, dict) and value:
            yield from flatten(value, source, key_path, key_places)
        else:
            yield Entry(key_path, _plain(value), key_places, spelling_of(mapping, key))


def apply(tree: dict[str, Any], entries: Iterable[Entry]) -> None:
    for entry in entries:
        put(tree, entry.path, entry.value)


def put(tree: dict[str, Any], path: KeyPath, value: Any) -> None:
    """Set one value and keep its siblings. An empty section adds nothing to one that exists."""
    for key in path[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    if value != {} or not isinstance(tree.get(path[-1]), dict):
        tree[path[-1]] = _plain(value)


def get(tree: Mapping[str, Any], key: str) -> Any:
    """The value under a dotted key, or None."""
    value: Any = tree
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _plain(value: Any) -> Any:
    """A copy made of built-in types."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
