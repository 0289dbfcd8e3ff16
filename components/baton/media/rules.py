"""The limits on a request's images, and the error for an image that cannot be used."""

from dataclasses import dataclass
from pathlib import Path

from baton.contract.limits import MAX_IMAGE_BYTES
from baton.errors import BatonError

MIB = 2**20


class MediaError(BatonError):
    """An image cannot be used. The message is for the client."""


@dataclass(frozen=True, kw_only=True)
class MediaRules:
    max_images: int
    max_file_bytes: int
    max_pixels: int
    seconds: float  # for all the images of a request
    local_folder: Path | None
    allow_private: bool


class ByteBudget:
    """The bytes that the files of one request may take, each and together."""

    def __init__(self, max_file_bytes: int, max_total_bytes: int = MAX_IMAGE_BYTES) -> None:
        self._max_file_bytes = max_file_bytes
        self._max_total_bytes = max_total_bytes
        self._total = 0

    def check(self, size: int) -> None:
        """Refuse a file that is known to have at least this size."""
        if size > self._max_file_bytes:
            limit = self._max_file_bytes / MIB
            raise MediaError(f"the file is larger than {limit:g} MiB (--max-file-size-mb)")

    def append(self, file: bytearray, piece: bytes) -> None:
        self.check(len(file) + len(piece))
        self._total += len(piece)
        if self._total > self._max_total_bytes:
            limit = self._max_total_bytes / MIB
            raise MediaError(f"the request's images together are larger than {limit:g} MiB")
        file += piece
