"""What a client has been sent of a stream. It is read only after a fault. Pure."""

import zlib

from baton.runtime.openai_wire import split_events

MAX_BYTES = 2**22  # compressed, which is some hundred thousand chunks
_BATCH_BYTES = 2**16


class Transcript:
    def __init__(self) -> None:
        self._recent = bytearray()
        self._batches: list[bytes] = []
        self._size = 0

    @property
    def is_whole(self) -> bool:
        return self._size <= MAX_BYTES

    def add(self, events: bytes) -> None:
        self._recent += events
        if len(self._recent) < _BATCH_BYTES:
            return
        if self.is_whole:
            self._batches.append(zlib.compress(self._recent, level=1))
            self._size += len(self._batches[-1])
        else:
            self._batches.clear()
        self._recent.clear()

    def events(self) -> list[bytes]:
        return split_events(b"".join([*map(zlib.decompress, self._batches), self._recent]))[0]
