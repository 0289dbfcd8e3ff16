"""A graph's processes: each supervisor writes its node's list, and `baton ps` reads them all."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from baton.errors import BatonError
from baton.graph.control.nodes import (
    LOCK,
    fetch_statuses,
    is_supervised,
    read_known_nodes,
    write_known_nodes,
)
from baton.runtime import locks
from baton.runtime.members import Member, live_members, write_json
from baton.runtime.state import StateDir

DOWN_SIGNAL = signal.SIGUSR1  # stops every node. Unlike SIGTERM, a second one does not kill

_FILE = "roster.json"
_POLL_SECONDS = 0.1
_WITHOUT_RECORD = ("etcd", "nats")


class StateDirLock:
    def __init__(self, state_dir: StateDir) -> None:
        paths = (state_dir.members, state_dir.graph / LOCK)
        self._pinned = [locks.PinnedPath(path) for path in paths]
        self._path = state_dir.path

    @property
    def problem(self) -> str | None:
        """No process would notice a new directory: each watches or holds parts of the old one."""
        for pinned in self._pinned:
            if not pinned.is_unchanged():
                name = pinned.path.name
                return f"the state directory {self._path} was deleted, or `{name}` in it"
        return None

    async def until_lost(self) -> None:
        while not self.problem:
            await asyncio.sleep(_POLL_SECONDS)


def lock_state_dir(state_dir: StateDir) -> StateDirLock:
    """Make the directory this supervisor's own, for as long as it lives."""
    signal.signal(DOWN_SIGNAL, lambda *_: os._exit(0))  # until there is something to drain
    try:
        if not locks.hold(state_dir.graph / LOCK):
            raise BatonError(
                f"another graph is running from the state directory {state_dir.path}; "
                "stop it, or give this one its own --port and --state-dir"
            )
        write_known_nodes(state_dir, None, None, [])
        write_process_table(state_dir, [])
        locks.keep_from_cleaners(state_dir.path)
        return StateDirLock(state_dir)  # it makes `members`, which marks a state directory
    except OSError as error:
        raise BatonError(f"cannot write to {state_dir.path}: {error.strerror}") from None


def write_process_table(state_dir: StateDir, members: Sequence[Member]) -> None:
    path = state_dir.graph / _FILE
    if not path.exists() or path.read_bytes().rstrip() != msgspec.json.encode(members):
        write_json(path, members)


def processes(state_dir: StateDir, *, refresh: bool = True) -> list[Member]:
    """Those of every node. Without `refresh`, other nodes' are as they were up to a second ago."""
    known = read_known_nodes(state_dir)
    others = known.others if known else []
    if refresh and others:
        others = fetch_statuses(state_dir, others)
    return local_processes(state_dir) + [member for node in others for member in node.members]


def local_processes(state_dir: StateDir) -> list[Member]:
    """The node's processes, as each reports itself, and then any that were started by hand."""
    if not (state_dir.path / "members").is_dir():
        return []
    live = {member.pid: member for member in live_members(state_dir)}
    rows = [_merged(row, live.pop(row.pid, None)) for row in _read_table(state_dir)]
    return rows + sorted(live.values(), key=lambda member: member.name)


def _has_processes(state_dir: StateDir) -> bool:
    return bool(processes(state_dir, refresh=False))


def running_state_dir(
    given: Path | None, is_in_use: Callable[[StateDir], bool] = _has_processes
) -> StateDir:
    """The directory that the user named, or else the only default one that is in use."""
    chosen = StateDir.chosen(given)
    graphs: dict[object, StateDir] = {}
    for state_dir in [chosen] if chosen else StateDir.defaults():
        if is_in_use(state_dir):
            known = read_known_nodes(state_dir)  # a launcher and its nodes may share a machine
            cluster = known.cluster if known else None
            graphs.setdefault(cluster or state_dir, state_dir)
    in_use = list(graphs.values())
    if len(in_use) > 1:
        choices = " or ".join(str(state_dir.path) for state_dir in in_use)
        raise BatonError(f"several graphs are running; pass --state-dir with {choices}")
    if not in_use:
        where = f"from {chosen.path}" if chosen else "from a default state directory"
        raise BatonError(f"no graph is running {where}; start one with `baton up`")
    return in_use[0]


def _merged(row: Member, report: Member | None) -> Member:
    """A process is `ready` only if both it and its supervisor say so."""
    if report is None:
        has_died = row.state == "ready" and row.role not in _WITHOUT_RECORD
        return msgspec.structs.replace(row, state="restarting") if has_died else row
    state = row.state if (report.state, row.state) == ("ready", "unlisted") else report.state
    return msgspec.structs.replace(
        report,
        name=row.name,
        state=state,
        group=row.group,
        node=row.node,
        model=report.model or row.model,
    )


def _read_table(state_dir: StateDir) -> list[Member]:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if is_supervised(state_dir):
            return msgspec.json.decode((state_dir.graph / _FILE).read_bytes(), type=list[Member])
    return []
