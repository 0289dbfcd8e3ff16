"""What a state directory's `logs` folder holds."""

import contextlib
from datetime import datetime
from pathlib import Path

import msgspec

from baton.runtime.state import StateDir

SUPERVISOR = "baton"  # in place of a process's name
BACKUPS = 3


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of a log file."""

    time: datetime  # when the supervisor read it
    process: str
    text: str
    is_json: bool = False  # the graph ran with `--log-json`, and `text` is such a line


class Group(msgspec.Struct, frozen=True):
    role: str
    processes: list[str]  # those that it starts with


def log_paths(state_dir: StateDir) -> list[Path]:
    """The newest first, as `RotatingFileHandler` names them."""
    suffixes = ["", *(f".{number + 1}" for number in range(BACKUPS))]
    return [state_dir.path / "logs" / f"graph.log{suffix}" for suffix in suffixes]


def groups_path(state_dir: StateDir) -> Path:
    """Each `Group` by its name, so that a name means the same once the graph has stopped."""
    return state_dir.path / "logs" / "groups.json"


def read_groups(state_dir: StateDir) -> dict[str, Group]:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(groups_path(state_dir).read_bytes(), type=dict[str, Group])
    return {}
