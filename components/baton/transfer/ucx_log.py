"""Learns which transport UCX has chosen. NIXL has no call for that, and UCX only logs it."""

import contextlib
import ctypes
import functools
import logging
import mmap
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from baton.runtime.ucx import Transport, read_transport

logger = logging.getLogger(__name__)

_USERS_VARIABLES = ("UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO")
_TABLE_LINE = re.compile(r"\[[^]]*\] \[[^]]*\]\s*([|+].*)?")
_CONNECTION = re.compile(r" (\S+) cfg#\d")
_LIBRARY = re.compile(r"/.*/libucs(?:-\w+)?\.so[\d.]*$", re.MULTILINE)
_MEMORY_KINDS = {"DRAM": "host", "VRAM": "cuda"}
_READ_BYTES = 4 * 2**20  # a small read may take another path, at no cost that matters


class UcxLog:
    """UCX's log, in a file in memory. Its tables are read, and its other lines are passed on."""

    def __init__(self) -> None:
        # UCX opens its log once, as it loads. A user who asks for that log gets it as it is.
        is_ours = not _library_path() and not any(name in os.environ for name in _USERS_VARIABLES)
        self._descriptor = os.memfd_create("baton-ucx-log") if is_ours else None
        self._library: ctypes.CDLL | None = None
        self._offset = 0
        self._is_own_connection = False
        self._transports: dict[str, Transport] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """For the making of an agent. A child process must not inherit these variables."""
        if self._descriptor is None:
            yield
            return
        ours = {"UCX_LOG_FILE": f"/proc/self/fd/{self._descriptor}", "UCX_PROTO_INFO": "y"}
        os.environ.update(ours)
        try:
            yield
        finally:
            for name in ours:
                os.environ.pop(name, None)
            if path := _library_path():
                self._library = ctypes.CDLL(path)
            self.read_on()

    def transport(self, memory: str) -> Transport | None:
        """UCX prints a table for each new kind of connection, so this is the newest kind's."""
        self.read_on()
        return self._transports.get(memory)

    def read_on(self) -> None:
        if self._descriptor is None or self._library is None:
            return
        with self._lock:
            self._library.ucs_log_flush()
            size = os.fstat(self._descriptor).st_size - self._offset
            data = os.pread(self._descriptor, max(size, 0), self._offset)
            data = data[: data.rfind(b"\n") + 1]
            self._offset += len(data)
            if data:
                _free_pages(self._descriptor, self._offset)
            if rows := list(self._table_rows(data.decode(errors="replace").splitlines())):
                for memory, kind in _MEMORY_KINDS.items():
                    if found := read_transport(rows, kind, _READ_BYTES):
                        self._transports[memory] = found

    def _table_rows(self, lines: list[str]) -> Iterator[str]:
        """Those about peers. A worker reads from itself only after a change of role."""
        for line in lines:
            if not _TABLE_LINE.fullmatch(line):
                logger.warning("%s", line)
                continue
            if heading := _CONNECTION.search(line):
                self._is_own_connection = heading[1] == "self"
            if not self._is_own_connection:
                yield line


def _free_pages(descriptor: int, end: int) -> None:
    """Those before `end`. The file keeps its size, since UCX writes on at an offset of its own."""
    if size := end - end % mmap.PAGESIZE:
        with contextlib.suppress(OSError), mmap.mmap(descriptor, size) as pages:
            pages.madvise(mmap.MADV_REMOVE)


def _library_path() -> str | None:
    """Of the library that writes UCX's log, if it is loaded. A wheel gives it a name of its own."""
    found = _LIBRARY.search(os.fsdecode(Path("/proc/self/maps").read_bytes()))
    return found[0] if found else None


@functools.cache
def ucx_log() -> UcxLog:
    """A process has one, however many agents it has."""
    return UcxLog()
