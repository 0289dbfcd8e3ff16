"""Which processes a state directory has: the supervisor writes the list, `baton ps` reads it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.runtime import locks
from baton.runtime.members import Member, live_members, write_json
from baton.runtime.state import StateDir

_LOCK, _ROSTER = "supervisor.lock", "roster.json"


def claim(state_dir: StateDir) -> None:
    """Make the directory this supervisor's own, for as long as it lives."""
    if not locks.hold(state_dir.graph / _LOCK):
        raise BatonError(
            f"another graph is running from the state directory {state_dir.path}; "
            "stop it, or give this one its own --port and --state-dir"
        )
    write_roster(state_dir, [])


def write_roster(state_dir: StateDir, members: Sequence[Member]) -> None:
    write_json(state_dir.graph / _ROSTER, members)


def processes(state_dir: StateDir) -> list[Member]:
    """The graph's processes, as each reports itself, and then any that were started by hand."""
    if not (state_dir.path / "members").is_dir():
        return []
    live = {member.pid: member for member in live_members(state_dir)}
    rows = [
        msgspec.structs.replace(live.pop(row.pid, row), name=row.name) for row in _roster(state_dir)
    ]
    return rows + sorted(live.values(), key=lambda member: member.name)


def running_state_dir(given: Path | None) -> StateDir:
    """The directory that the user named, or else the only default one that is in use."""
    chosen = StateDir.chosen(given)
    in_use = [each for each in ([chosen] if chosen else StateDir.defaults()) if processes(each)]
    if len(in_use) > 1:
        choices = " or ".join(str(each.path) for each in in_use)
        raise BatonError(f"several graphs are running; pass --state-dir with {choices}")
    if not in_use:
        where = f"from {chosen.path}" if chosen else "from a default state directory"
        raise BatonError(f"no graph is running {where}; start one with `baton up`")
    return in_use[0]


def _roster(state_dir: StateDir) -> list[Member]:
    with contextlib.suppress(FileNotFoundError):
        if locks.is_held(state_dir.graph / _LOCK):
            return msgspec.json.decode((state_dir.graph / _ROSTER).read_bytes(), type=list[Member])
    return []
