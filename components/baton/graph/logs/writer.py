"""Keeps a supervisor's lines in a few files of bounded size. The graph never waits for the disk."""

import contextlib
import logging
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler

import msgspec

from baton.errors import BatonError
from baton.graph.logs.entries import (
    BACKUPS,
    SUPERVISOR,
    Entry,
    Group,
    groups_path,
    log_paths,
    read_groups,
)
from baton.graph.plan.launch import Launch
from baton.runtime.logs import as_json_line
from baton.runtime.members import write_json
from baton.runtime.output import QueuedWriter
from baton.runtime.state import StateDir, private_folder

MAX_FILE_BYTES = 8 * 2**20

_FILES_PER_DISK = 64  # on a small disk, a file is no more than one such part
# More than a supervisor's reserve, so that the log cannot take what that frees for a restart.
_SPARED_BYTES = 3 * 2**20


class LogWriter(QueuedWriter):
    """Lines that the disk has no room or no time for are dropped and counted."""

    def __init__(self, state_dir: StateDir, as_json: bool, max_bytes: int = MAX_FILE_BYTES) -> None:
        self._path = log_paths(state_dir)[0]
        self._as_json = as_json
        with contextlib.suppress(OSError, BatonError):  # serving matters more
            disk = shutil.disk_usage(private_folder(self._path.parent))
            max_bytes = min(max_bytes, disk.total // _FILES_PER_DISK or max_bytes)
        self._handler = _Handler(self._path, "a", max_bytes, BACKUPS, "utf-8", delay=True)
        self._handler.terminator = ""
        super().__init__(lambda text: self._encode(text, SUPERVISOR))

    def log(self, text: str, name: str = SUPERVISOR) -> None:
        self.write(self._encode(text, name))

    def _encode(self, text: str, name: str) -> bytes:
        text = as_json_line(text, name) if self._as_json else text
        return msgspec.json.encode(Entry(datetime.now(UTC), name, text, self._as_json)) + b"\n"

    def _send(self, data: bytes) -> bytes:
        try:
            if not self._path.exists():  # deleted by hand, and its space is not free until now
                self._handler.drop_stream()
            disk = shutil.disk_usage(self._path.parent)
            if disk.total and disk.free < _SPARED_BYTES:
                return data
            is_mid_line = self._handler.stream is None and self._ends_mid_line()
            self._handler.append(("\n" if is_mid_line else "") + data.decode())
        except OSError:
            self._handler.drop_stream()
            return data
        return b""

    def _ends_mid_line(self) -> bool:
        """As after a write that a full disk or a crash cut short."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(-1, 2)
            return file.read(1) != b"\n"
        return False


class _Handler(RotatingFileHandler):
    """`logging` flushes and closes every handler at the exit, which a frozen disk would hold up."""

    def append(self, text: str) -> None:
        self.emit(logging.makeLogRecord({"msg": text}))
        assert self.stream is not None
        self.stream.flush()

    def flush(self) -> None:
        """`append` has left nothing to flush."""

    def close(self) -> None:
        """The file closes with the process."""

    def handleError(self, record: logging.LogRecord) -> None:
        raise OSError("the line was not written")

    def drop_stream(self) -> None:
        """With the text that it still holds. The next line opens the file again."""
        stream, self.stream = self.stream, None
        with contextlib.suppress(OSError):
            if stream is not None:
                stream.close()


def write_groups(state_dir: StateDir, launches: Iterable[Launch], *, adding: bool = False) -> None:
    groups = read_groups(state_dir) if adding else {}
    for launch in launches:
        group = groups.setdefault(launch.group or launch.role, Group(launch.role, []))
        group.processes.append(launch.name)
    with contextlib.suppress(OSError):
        write_json(groups_path(state_dir), groups)
