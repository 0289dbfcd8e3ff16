"""Reads the URLs that need no network: `data:` and `file:`."""

import base64
import binascii
import os
import stat
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from baton.media.rules import MIB, ByteBudget, MediaError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_OUTSIDE = "its file is outside the folder of --allowed-local-media-path"


def read_data_url(url: str, budget: ByteBudget) -> bytes:
    """The type that the URL states is not read: only the content tells."""
    header, comma, text = url.partition(",")
    if not comma:
        raise MediaError("its data URL has no comma; expected data:image/png;base64,...")
    content = unquote_to_bytes(text)
    if header.rstrip().lower().endswith("base64"):
        letters = content.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        budget.check(len(letters) * 3 // 4)
        try:
            content = base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
        except binascii.Error:
            raise MediaError("its data URL is not valid base64") from None
    budget.append(bytearray(), content)
    return content


def read_file_url(url: str, budget: ByteBudget, folder: Path | None) -> bytes:
    if folder is None:
        raise MediaError("local files need a worker with --allowed-local-media-path")
    try:
        return _read_within(folder.resolve(), _path_of(url), budget)
    except OSError as error:
        raise MediaError(f"its file cannot be read: {error.strerror}") from None
    except ValueError:
        raise MediaError("its URL is malformed; expected file:///folder/name") from None


def _path_of(url: str) -> Path:
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise ValueError
    return Path(os.path.realpath(os.fsdecode(unquote_to_bytes(parts.path))))


def _read_within(folder: Path, path: Path, budget: ByteBudget) -> bytes:
    # Before any other complaint, so that a client cannot learn which files exist elsewhere.
    if not path.is_relative_to(folder):
        raise MediaError(_OUTSIDE)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)  # a pipe would block
    try:
        # A folder on the way may have become a link since the check above.
        if not Path(f"/proc/self/fd/{descriptor}").readlink().is_relative_to(folder):
            raise MediaError(_OUTSIDE)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise MediaError("its path is not that of a regular file")
        budget.check(status.st_size)
        file = bytearray()
        while piece := os.read(descriptor, MIB):
            budget.append(file, piece)
        return bytes(file)
    finally:
        os.close(descriptor)
