"""Each of a deployment's processes keeps a record of itself in the state directory."""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec

from baton.errors import BatonError
from baton.runtime import locks
from baton.runtime.etcd import ENDPOINTS_VARIABLE, Etcd
from baton.runtime.state import StateDir

logger = logging.getLogger(__name__)

State = Literal[
    "starting",
    "ready",
    "unlisted",
    "frozen",
    "draining",
    "restarting",
    "stopped",
    "failed",
    "unreachable",
]
WORKER_ROLES = ("prefill", "decode", "aggregated", "encode")
HEARTBEAT_SECONDS = 0.5
FROZEN_SECONDS = 10  # after which Dynamo drops a stopped process from discovery
# By this a supervisor finds the record of what it started, even through an MPI launcher.
RECORD_VARIABLE = "BATON_RECORD"


class Member(msgspec.Struct, frozen=True):
    """One row of `baton ps`."""

    name: str
    role: str
    pid: int | None
    state: State
    worker_id: int | None = None
    metrics_url: str | None = None
    control_url: str | None = None
    group: str | None = None  # None for a process that was started by hand
    node: str | None = None
    numerics: str | None = None  # exact or fast, once a worker's engine has started
    model: str | None = None  # a worker's served name

    @property
    def is_worker(self) -> bool:
        return self.role in WORKER_ROLES


def models_of(members: Iterable[Member]) -> list[str]:
    """The served names, in the order of their first workers."""
    return list(dict.fromkeys(member.model for member in members if member.model))


class Membership:
    """This process's own record."""

    def __init__(self, state_dir: StateDir, role: str) -> None:
        forget_dead(state_dir)
        self.state_dir = state_dir
        self.is_supervised = bool(os.environ.get(RECORD_VARIABLE))
        self._path = record_path(state_dir, os.environ.pop(RECORD_VARIABLE, "") or new_record())
        self._member = Member(f"{role}-{os.getpid()}", role, os.getpid(), "starting")
        self._folder = locks.PinnedPath(self._path.parent)
        self._is_written = True
        self.update()

    @property
    def state(self) -> State:
        return self._member.state

    async def until_deleted(self) -> None:
        """Return when the state directory is gone."""
        while self._folder.is_unchanged():
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def beat(self) -> None:
        """From now on, touch the record, to show that this process's event loop still runs."""
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self.beat)
        with contextlib.suppress(OSError):  # the next beat tries again
            if not (self._is_written and self._path.exists()):
                self.update()
            os.utime(self._path)

    def update(self, **changes: object) -> None:
        self._member = msgspec.structs.replace(self._member, **changes)
        if not self._folder.is_unchanged():  # a new folder of that name is another deployment's
            return
        try:
            if not (lock := self._path.with_suffix(".lock")).exists():
                locks.hold(lock)
            write_json(self._path, self._member)
        except OSError as error:  # serving matters more than the record
            if self._is_written:
                logger.warning(
                    "Cannot write %s, and will try again: %s", self._path, error.strerror
                )
            self._is_written = False
        else:
            self._is_written = True


def write_json(path: Path, value: object) -> None:
    """A reader sees the old content or the new. Only on a full disk may it see a mixture."""
    draft, data = path.with_suffix(".draft"), msgspec.json.encode(value)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        with path.open("r+b") as file:  # overwriting in place needs no new blocks
            file.write(data.ljust(path.stat().st_size))


def live_members(state_dir: StateDir) -> list[Member]:
    return [_as_seen(path, member) for path, member in _records(state_dir) if _is_alive(path)]


def new_record() -> str:
    return secrets.token_hex(8)


def record_path(state_dir: StateDir, record: str) -> Path:
    """The file's time of change is the last heartbeat."""
    return state_dir.members / f"{record}.json"


def read_record(path: Path) -> Member | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Member)
    return None


def forget_dead(state_dir: StateDir, environ: Mapping[str, str] = os.environ) -> None:
    """Take dead workers out of discovery, where they would draw requests for 10 s more."""
    for path, member in _records(state_dir):
        if not _is_alive(path):
            if member.worker_id is not None:
                _deregister(state_dir.discovery, member.worker_id)
                if environ.get(ENDPOINTS_VARIABLE, "").strip():
                    with contextlib.suppress(BatonError):  # its lease has ended, or soon will
                        Etcd(environ).evict(member.worker_id)
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)


def _as_seen(record: Path, member: Member) -> Member:
    """A frozen process cannot update its record, so the age of the record decides."""
    with contextlib.suppress(FileNotFoundError):
        if member.state == "ready" and time.time() - record.stat().st_mtime > FROZEN_SECONDS:
            return msgspec.structs.replace(member, state="frozen")
    return member


def _is_alive(record: Path) -> bool:
    return locks.is_held(record.with_suffix(".lock"))


def _records(state_dir: StateDir) -> Iterator[tuple[Path, Member]]:
    for path in sorted(state_dir.members.glob("*.json")):
        if member := read_record(path):
            yield path, member


def _deregister(discovery: Path, worker_id: int) -> None:
    # Not every entry has its worker's id in its name, but each has it in its JSON.
    # The model card goes first: with a card and no instance, the frontend fails every request.
    for entry in sorted(discovery.glob("v1/*/*"), key=lambda path: path.parent.name != "mdc"):
        with contextlib.suppress(FileNotFoundError):
            if str(worker_id).encode() in entry.read_bytes():
                entry.unlink()
