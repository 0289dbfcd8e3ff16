"""What a graph file may hold. Every error names its file and line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import BatonError
from baton.frontend.settings import FrontendSettings
from baton.settings.declare import to_argv
from baton.settings.spelling import suggestion
from baton.settings.values import shown, to_float, to_int
from baton.settings.worker import WorkerSettings
from baton.settings.yaml_file import Section, check_keys, place_of, read_yaml, spelling_of

ROLES = ("prefill", "decode", "aggregated", "encode")
RESTART_POLICIES = ("on-failure", "always", "never")
MAX_REPLICAS = 256
DEFAULT_HEARTBEAT_SECONDS = 5

_GROUP_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_SET_ELSEWHERE = {
    "model": "the graph's own `model`",
    "model-path": "the graph's own `model`",
    "disaggregation-mode": "the group's `role`",
    "state-dir": "`baton up --state-dir`",
    "dry-run": "`python -m worker --dry-run`",
}


@dataclass(frozen=True)
class Group:
    """Workers that are alike."""

    name: str
    place: str  # file:line
    role: str
    replicas: int
    argv: tuple[str, ...]
    env: dict[str, str]
    restart: str


@dataclass(frozen=True)
class Graph:
    name: str
    path: Path
    model: str | None
    frontend_argv: tuple[str, ...]
    groups: tuple[Group, ...]
    heartbeat_seconds: float


def shipped_graphs() -> dict[str, Path]:
    """A wheel has them beside this module, and a checkout in graphs/."""
    here = Path(__file__).resolve().parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[2] / "graphs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_graph(name: str) -> Path:
    path, shipped = Path(name), shipped_graphs()
    if path.exists() and not path.is_dir():
        return path
    if name not in shipped:
        raise BatonError(
            f"{name!r} is neither a file nor one of the shipped graphs ({', '.join(shipped)})"
        )
    return shipped[name]


def read_graph(path: Path) -> Graph:
    top = read_yaml(path)
    check_keys(top, ("name", "model", "frontend", "workers", "heartbeat-seconds"))
    workers = _section(top, "workers")
    graph = Graph(
        name=_text(top, "name") or path.stem,
        path=path,
        model=_text(top, "model"),
        frontend_argv=_flags(FrontendSettings, _section(top, "frontend"), path.parent),
        groups=tuple(_group(workers, name, path.parent) for name in workers),
        heartbeat_seconds=_heartbeat_seconds(top),
    )
    if not any(group.replicas and group.role in ("decode", "aggregated") for group in graph.groups):
        raise _error(top, "workers", "no worker could answer; add a decode or aggregated one")
    return graph


def _group(workers: Section, name: Any, folder: Path) -> Group:
    if not _GROUP_NAME.fullmatch(str(name)):
        raise _error(workers, name, "a group's name has up to 63 letters, digits, '-' and '_'")
    group = _section(workers, name)
    check_keys(group, ("role", "replicas", "args", "env", "restart"))
    role = _choice(group, "role", ROLES)
    if role is None:
        raise _error(workers, name, f"the group needs a role, one of {', '.join(ROLES)}")
    return Group(
        name=str(name),
        place=place_of(workers, name, ""),
        role=role,
        replicas=_replicas(group),
        argv=_flags(WorkerSettings, _section(group, "args"), folder),
        env=_variables(_section(group, "env")),
        restart=_choice(group, "restart", RESTART_POLICIES) or "on-failure",
    )


def _flags(settings: type, args: Section, folder: Path) -> tuple[str, ...]:
    for key in args:
        if key in _SET_ELSEWHERE:
            raise _error(args, key, f"this cannot be set here; use {_SET_ELSEWHERE[key]}")
        if "\0" in spelling_of(args, key):
            raise _error(args, key, "a value cannot hold a NUL character")
    return tuple(to_argv(settings, args, folder=folder))


def _replicas(group: Section) -> int:
    try:
        count = 1 if group.get("replicas") is None else to_int(group["replicas"])
    except ValueError as error:
        raise _error(group, "replicas", str(error)) from None
    if not 0 <= count <= MAX_REPLICAS:
        raise _error(group, "replicas", f"expected 0 to {MAX_REPLICAS}, got {count}")
    return count


def _heartbeat_seconds(top: Section) -> float:
    key = "heartbeat-seconds"
    try:
        seconds = DEFAULT_HEARTBEAT_SECONDS if top.get(key) is None else to_float(top[key])
    except ValueError as error:
        raise _error(top, key, str(error)) from None
    if seconds != 0 and not 1 <= seconds <= 3600:
        raise _error(top, key, f"expected 1 to 3600, or 0 for no limit, got {seconds:g}")
    return seconds


def _variables(env: Section) -> dict[str, str]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise _error(env, name, "this is not the name of an environment variable")
    return {str(name): _text(env, name) or "" for name in env}


def _section(parent: Section, key: Any) -> Section:
    value = parent.get(key)
    if value is None:
        return Section(place_of(parent, key, ""))
    if not isinstance(value, Section):
        raise _error(parent, key, f"expected 'key: value' lines, got {shown(value)}")
    return value


def _text(parent: Section, key: Any) -> str | None:
    value = parent.get(key)
    if isinstance(value, dict | list):
        raise _error(parent, key, f"expected a single value, got {shown(value)}")
    if isinstance(value, str) and "\0" in value:
        raise _error(parent, key, "a value cannot hold a NUL character")
    return None if value is None else spelling_of(parent, key)


def _choice(parent: Section, key: str, choices: Sequence[str]) -> str | None:
    text = _text(parent, key)
    if text is not None and text not in choices:
        problem = f"expected one of {', '.join(choices)}, got {text!r}{suggestion(text, choices)}"
        raise _error(parent, key, problem)
    return text


def _error(parent: Section, key: Any, problem: str) -> BatonError:
    return BatonError(f"{place_of(parent, key, '')}: {key}: {problem}")
