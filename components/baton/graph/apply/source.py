"""The file that a running graph came from, and the flags that overruled it.

An apply keeps those flags, or `baton up GRAPH --port 9000` would look like a change of port.
"""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.graph.spec.graph import Graph
from baton.graph.spec.variables import mask
from baton.runtime.members import write_json
from baton.runtime.state import StateDir
from baton.settings.schema.flags import other_names
from baton.settings.schema.yaml_file import Section, parse_yaml, read_text
from baton.settings.worker import WorkerSettings

_FILE = "source.json"


class Override(msgspec.Struct, frozen=True):
    value: str | None  # None for a secret, which no file may hold
    written: str  # a digest of what the file had in its place


class Source(msgspec.Struct, frozen=True):
    path: str
    digest: str
    overrides: dict[str, Override]  # by the path of `--set`
    model: str | None = None  # `--model`, which unlike `--set` is not looked for beside the file

    def has_changed(self) -> bool:
        try:
            return _digest(read_text(Path(self.path))) != self.digest
        except BatonError:  # a file that is gone holds no edit to tell of
            return False

    def kept_overrides(self, path: Path, given: Sequence[str]) -> dict[str, str]:
        """One ends when it is given again, or when its key is edited in the file."""
        top = _top(read_text(path), path)
        again = {assignment.partition("=")[0] for assignment in given}
        kept = {}
        for key, override in self.overrides.items():
            if key not in again and override.written == _written(top, key):
                if override.value is None:
                    raise BatonError(
                        f"the graph runs with a secret from --set {key}; give it again"
                    )
                kept[key] = override.value
        return kept


def source_of(graph: Graph, sets: Sequence[str], model: str | None) -> Source | None:
    """None for a graph that cannot be read twice, as from a pipe."""
    if not graph.path.is_file():
        return None
    text = read_text(graph.path)
    top, secrets = _top(text, graph.path), set(graph.secret_values.values())
    values: Mapping[str, str] = dict(assignment.split("=", 1) for assignment in sets)
    overrides = {
        key: Override(None if value in secrets else value, _written(top, key))
        for key, value in values.items()
    }
    return Source(str(graph.path.absolute()), _digest(text), overrides, model)


def write_source(state_dir: StateDir, source: Source | None) -> None:
    with contextlib.suppress(OSError):  # serving matters more
        write_json(state_dir.graph / _FILE, source)


def read_source(state_dir: StateDir) -> Source | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        source: Source | None = msgspec.json.decode(
            (state_dir.graph / _FILE).read_bytes(), type=Source | None
        )
        return source
    return None


def _top(text: str, path: Path) -> Section:
    return parse_yaml(mask(text), str(path))


def _written(top: Section, key: str) -> str:
    """A digest of what `--set` replaces, and of whether its group is there."""
    parts = key.split(".")
    has_group = parts[0] == "workers" and _at(top, parts[:2]) is not None
    args = _at(top, parts[:3]) if parts[2:3] == ["args"] else None
    if isinstance(args, Section) and (flag := ".".join(parts[3:])):
        names = (flag, *other_names(WorkerSettings, flag, args))
        values = [args.get(name) for name in names] + [_at(args, parts[3:]) if parts[4:] else None]
    else:
        values = [_at(top, parts)]
    return _digest(repr((has_group, [value for value in values if value is not None])))


def _at(value: object, parts: Sequence[str]) -> object:
    for part in parts:
        items = value.items() if isinstance(value, Section) else ()
        value = next((item for name, item in items if str(name) == part), None)
    return value


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
