"""A graph's file with its overrides applied and its variables filled in, and that as text again."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from baton.errors import BatonError
from baton.gateways.settings import API_KEY_VARIABLE
from baton.graph.spec.graph import Secret
from baton.graph.spec.overrides import apply_override
from baton.graph.spec.problems import Problems
from baton.graph.spec.schema import GraphKeys
from baton.graph.spec.secrets import Secrets
from baton.graph.spec.variables import escape, expand, mask, names_in, unmask
from baton.settings.schema.setting import settings_of
from baton.settings.schema.yaml_file import (
    MAX_CHARACTERS,
    Section,
    parse_yaml,
    read_scalar,
    spelling_of,
)
from baton.settings.worker import WorkerSettings

KeyPath = tuple[Any, ...]

_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9_./-]*")


def load(
    text: str, source: str, environ: Mapping[str, str], sets: Sequence[str], problems: Problems
) -> tuple[Section, Secrets]:
    """In the result, a `Secret` stands in the place of each secret value."""
    top = parse_yaml(mask(text), source)
    for key in [key for key in top if str(key).startswith("x-") or key == "$schema"]:
        del top[key]
    _unmask(top)
    for assignment in sets:
        with problems.noted():
            apply_override(top, assignment)
    _check_size(top, environ)
    names = [name for *_, written in _scalars(top) for name in names_in(written)]
    secrets_only = Section(top.place)
    if "secrets" in top:  # first, since they decide how the rest is filled in
        secrets_only["secrets"], secrets_only.places = top.pop("secrets"), top.places
        _fill(secrets_only, Secrets({}, (), environ), environ, problems, refuse_secrets=False)
    declared = GraphKeys.read(secrets_only, problems).secrets
    _add_from_environment(top, environ, API_KEY_VARIABLE in declared)
    secrets = Secrets(declared, names, environ)
    _fill(top, secrets, environ, problems, refuse_secrets=True)
    _find_json_files(top, Path(source).parent)
    top |= secrets_only
    return top, secrets


def portable_text(top: Section, default_name: str) -> str:
    """YAML that reads as the same graph on any machine which has the secrets' variables."""
    named = top.only(top.keys())  # a copy
    if named.get("name") in (None, ""):
        named["name"] = default_name
    return str(yaml.serialize(_node(named, ()), Dumper=yaml.BaseDumper, width=sys.maxsize))


def _check_size(top: Section, environ: Mapping[str, str]) -> None:
    """Runs before any variable is filled in, since each use of one makes a copy of its value."""
    lengths, size = {name: len(value) for name, value in environ.items()}, 0
    for *_, place, written in _scalars(top):
        size += len(written) + sum(lengths.get(name, 0) for name in names_in(written))
        if size > MAX_CHARACTERS:
            raise BatonError(
                f"{place}: with its variables and --set, the graph expands to more than "
                f"{MAX_CHARACTERS >> 20} MiB of text"
            )


def _add_from_environment(top: Section, environ: Mapping[str, str], key_declared: bool) -> None:
    """Write down what this machine's variables decide, so that the other nodes agree."""
    if "gateway" in top and (key_declared or environ.get(API_KEY_VARIABLE, "").strip()):
        _default(_child(top, "gateway"), "api-key", f"${{{API_KEY_VARIABLE}}}")
    if top.get("nodes") and environ.get("ETCD_ENDPOINTS", "").strip():
        _default(_child(top, "discovery"), "etcd", "${ETCD_ENDPOINTS}")


def _find_json_files(top: Section, folder: Path) -> None:
    """Make each `@FILE` beside the graph absolute, since the check of a flag knows no folder."""
    flags = {
        flag
        for setting in settings_of(WorkerSettings)
        if setting.kind is dict
        for flag in setting.flags
    }
    for container, path, _, written in _scalars(top):
        if path[-2:-1] == ("args",) and f"--{path[-1]}" in flags and written.startswith("@"):
            beside = folder / written[1:]
            if os.path.isfile(beside):  # noqa: PTH113 (Path's own raises on a long name)
                _store(container, path[-1], f"@{beside.absolute()}")


def _child(top: Section, key: str) -> object:
    if top.get(key) is None:
        top[key] = Section(top.places.setdefault(key, top.place))
    return top[key]


def _default(section: object, key: str, value: str) -> None:
    if isinstance(section, Section) and section.get(key) in (None, ""):
        section[key], section.places[key] = value, section.place
        section.spellings.pop(key, None)


def _scalars(
    value: Any, path: KeyPath = (), place: str = ""
) -> Iterator[tuple[Any, KeyPath, str, str]]:
    """Each single value's container, path, place and spelling."""
    keys = list(value) if isinstance(value, Section) else range(len(value))
    for key in keys:
        here = value.places[key] if isinstance(value, Section) else place
        if isinstance(value[key], Section | list):
            yield from _scalars(value[key], (*path, key), here)
        elif value[key] is not None:
            yield value, (*path, key), here, spelling_of(value, key)


def _store(container: Any, key: Any, value: object) -> None:
    container[key] = value
    if isinstance(container, Section):
        container.spellings.pop(key, None)


def _unmask(top: Section) -> None:
    for container, path, _, written in _scalars(top):
        if unmask(written) != written:
            _store(container, path[-1], unmask(written))


def _fill(
    top: Section,
    secrets: Secrets,
    environ: Mapping[str, str],
    problems: Problems,
    refuse_secrets: bool,
) -> None:
    for container, path, place, written in _scalars(top):
        key = path[-1]
        where = f"{place}: {key if isinstance(container, Section) else path[-2]}"
        try:
            if path == ("gateway", "api-key") and written:
                _store(container, key, secrets.take(API_KEY_VARIABLE, written, where))
            elif _is_in_env(path) and secrets.is_secret(str(key), written):
                _store(container, key, secrets.take(str(key), written, where))
            elif "${" in written:
                if refuse_secrets and not _is_ssh(path):
                    _refuse_secrets(written, secrets)
                _store(container, key, expand(written, environ))
        except ValueError as error:
            problems.append(f"{where}: {error}")
            _store(container, key, None)


def _refuse_secrets(written: str, secrets: Secrets) -> None:
    if name := next(filter(secrets.is_secret_name, names_in(written)), None):
        raise ValueError(
            f"{name} counts as a secret, and here it would show in command lines and rendered "
            "files; pass it through `env`, or rename the variable if it is none"
        )


def _is_in_env(path: KeyPath) -> bool:
    owner = path[:-2]
    named = len(owner) == 2 and owner[0] in ("nodes", "workers")
    return path[-2:-1] == ("env",) and (named or owner in ((), ("frontend",)))


def _is_ssh(path: KeyPath) -> bool:
    """Whether it is a node's `ssh` or `ssh-options`, which only the launching machine reads."""
    return path[:1] == ("nodes",) and path[2:3] in (("ssh",), ("ssh-options",))


def _node(value: Any, path: KeyPath, spelling: str | None = None) -> yaml.Node:
    if isinstance(value, Section):
        pairs = [
            (_scalar(key), _node(item, (*path, key), value.spellings.get(key)))
            for key, item in value.items()
            if not _is_ssh((*path, key))
        ]
        return yaml.MappingNode("tag:yaml.org,2002:map", pairs)
    if isinstance(value, list):
        return yaml.SequenceNode("tag:yaml.org,2002:seq", [_node(item, path) for item in value])
    if isinstance(value, Secret):
        return _scalar(f"${{{value.variable}{':-' if value.optional else ''}}}")
    return _scalar(escape(value)) if isinstance(value, str) else _scalar(value, spelling)


def _scalar(value: object, spelling: str | None = None) -> yaml.Node:
    if isinstance(value, str):
        text, plain = value, _PLAIN.fullmatch(value) and read_scalar(value) == value
    else:
        text, plain = spelling or ("null" if value is None else str(value)), True
    return yaml.ScalarNode("tag:yaml.org,2002:str", text, style=None if plain else '"')
