"""Reads a state directory's log from where it last stopped, across any rotation."""

import contextlib
import hashlib
from typing import Annotated, BinaryIO

import msgspec

from baton.errors import BatonError
from baton.graph.logs.entries import Entry, log_paths
from baton.runtime.state import StateDir

_PAGE_BYTES = 2**20
_decoder = msgspec.json.Decoder(Entry)


class Cursor(msgspec.Struct, frozen=True):
    # A digest of the file's first line. A rotation changes its name, and reuses its inode.
    file: str = ""
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


class Page(msgspec.Struct, frozen=True):
    entries: list[Entry]
    end: Cursor
    has_more: bool = False
    has_gap: bool = False  # the file that the cursor was in has been rotated away


def read_page(state_dir: StateDir, start: Cursor) -> Page:
    try:
        with contextlib.ExitStack() as stack:
            return _read(_open_files(state_dir, stack), start)
    except OSError as error:
        raise BatonError(f"cannot read the log in {state_dir.path}: {error.strerror}") from None


def _open_files(state_dir: StateDir, stack: contextlib.ExitStack) -> dict[str, BinaryIO]:
    """The oldest first. They are opened the way that a rotation moves them, so none is missed."""
    files: dict[str, BinaryIO] = {}
    for path in log_paths(state_dir):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            file = stack.enter_context(path.open("rb"))
            first = next((line for line in file if line.strip()), b"")
            if first.endswith(b"\n"):
                files.setdefault(hashlib.sha256(first).hexdigest()[:16], file)
    return dict(reversed(files.items()))


def _read(files: dict[str, BinaryIO], start: Cursor) -> Page:
    names = list(files)
    has_gap = bool(start.file) and start.file not in files
    for name in names[names.index(start.file) if start.file in files else 0 :]:
        offset = start.offset if name == start.file else 0
        files[name].seek(offset)
        if lines := [line for line in files[name].readlines(_PAGE_BYTES) if line.endswith(b"\n")]:
            size = sum(map(len, lines))
            has_more = size >= _PAGE_BYTES or name != names[-1]
            return Page(_decoded(lines), Cursor(name, offset + size), has_more, has_gap)
    return Page([], start)


def _decoded(lines: list[bytes]) -> list[Entry]:
    entries = []
    for line in lines:
        with contextlib.suppress(ValueError):  # a full disk has cut it short
            entries.append(_decoder.decode(line))
    return entries
