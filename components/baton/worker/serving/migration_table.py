"""Where a request's prompt ended when it first came.

Dynamo migrates a request by sending it again under the same id, with the answer so far appended to
the prompt and nothing to mark it. Penalties and usage need to know where the client's part ends.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from baton.contract import Request
from baton.worker.serving.images import hash_images

logger = logging.getLogger(__name__)

_RECORD = struct.Struct("<8sIIQI")  # a checksum, an `OriginalPrompt`, and the final length
_UNFINISHED = 2**32 - 1
_FILE_BYTES = 24 * 2**20
_SLOTS = _FILE_BYTES // _RECORD.size
_FREE_SPACE_FACTOR = 10  # on a disk with less than this many times the size, the file stays sparse
_CHECKED_TOKENS = 32


class OriginalPrompt(NamedTuple):
    """A request's prompt as the client sent it, before any migration."""

    prompt_tokens: int  # before any image is expanded
    cached_tokens: int
    images_hash: int = 0  # a URL may have other content when it is fetched again

    @classmethod
    def of(cls, request: Request, cached_tokens: int) -> Self:
        return cls(len(request.prompt), cached_tokens, hash_images(request.images))


class MigrationTable:
    """A hash table of fixed size in a file, which all workers of a state directory share.

    So it outlives the worker that died, and needs no cleaning: a new record overwrites an old one.
    Nor does it need a lock, since a torn or foreign record fails its checksum.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._has_failed = False
        # A preallocated file can still be written when the disk is full.
        with contextlib.suppress(OSError):
            if shutil.disk_usage(path).free >= _FREE_SPACE_FACTOR * _FILE_BYTES:
                os.posix_fallocate(self._descriptor, 0, _FILE_BYTES)

    def put(
        self,
        request_id: str,
        prompt: Sequence[int],
        original: OriginalPrompt,
        final_length: int = _UNFINISHED,
    ) -> None:
        """`final_length` counts the prompt and the whole answer, once that has been sent.

        The worker may still die before its last outputs arrive, so such a record stays. It matches
        only what a retry could be, since a client may use an id again for its next turn.
        """
        checksum = _checksum(request_id, prompt, original, final_length)
        self._write(request_id, _RECORD.pack(checksum, *original, final_length))

    def delete(self, request_id: str) -> None:
        """A client can choose its request's id, and may use it again for a longer prompt."""
        self._write(request_id, bytes(_RECORD.size))

    def get(self, request_id: str, prompt: Sequence[int]) -> OriginalPrompt | None:
        record = os.pread(self._descriptor, _RECORD.size, _offset(request_id))
        checksum, *fields, final_length = _RECORD.unpack(record.ljust(_RECORD.size, b"\0"))
        original = OriginalPrompt(*fields)
        shortest = original.prompt_tokens + (final_length != _UNFINISHED)
        if not shortest <= len(prompt) <= final_length:
            return None
        is_intact = checksum == _checksum(request_id, prompt, original, final_length)
        return original if is_intact else None

    def _write(self, request_id: str, record: bytes) -> None:
        try:
            os.pwrite(self._descriptor, record, _offset(request_id))
        except OSError as error:  # a full disk must not fail the request
            if not self._has_failed:
                self._has_failed = True
                logger.warning("Migrated requests may report wrong usage: %s", error)


def _offset(request_id: str) -> int:
    return int.from_bytes(_digest(request_id)) % _SLOTS * _RECORD.size


def _checksum(
    request_id: str, prompt: Sequence[int], original: OriginalPrompt, final_length: int
) -> bytes:
    tail = prompt[max(0, original.prompt_tokens - _CHECKED_TOKENS) : original.prompt_tokens]
    return _digest(f"{request_id} {tuple(original)} {final_length} {list(tail)}")


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
