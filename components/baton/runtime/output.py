"""Output that never makes its writer wait. What the reader does not take is dropped and counted."""

import atexit
import os
import select
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from baton.contract.background import start_thread

MAX_WAITING_BYTES = 4 * 2**20
FLUSH_SECONDS = 2

_outputs: list["QueuedWriter"] = []


class QueuedWriter(ABC):
    """Writes from a thread of its own. Thread-safe."""

    def __init__(self, format_notice: Callable[[str], bytes]) -> None:
        """`format_notice` makes a line of the sentence that counts what was dropped."""
        self._format_notice = format_notice
        self._changed = threading.Condition()
        self._waiting: deque[bytes | int] = deque()  # a number is a gap of so many lines
        self._waiting_bytes = 0
        self._lost_lines = 0
        self._is_mid_line = False
        start_thread("output", self._keep_writing, self._restart)
        _outputs.append(self)

    def write(self, data: bytes, *, droppable: bool = True) -> None:
        with self._changed:
            if not droppable or self._waiting_bytes < MAX_WAITING_BYTES:
                self._waiting.append(data)
                self._waiting_bytes += len(data)
            elif isinstance(gap := self._waiting[-1], int):
                self._waiting[-1] = gap + data.count(b"\n")
            else:
                self._waiting.append(data.count(b"\n"))
            self._changed.notify_all()

    def flush(self) -> bool:
        """Wait for as long as the reader takes something. Return whether it took all."""
        with self._changed:
            while before := len(self._waiting):
                if not self._changed.wait_for(lambda: len(self._waiting) < before, FLUSH_SECONDS):
                    return False
        return True

    def _restart(self, _: BaseException) -> None:
        """There is nowhere to report the failure but in the count."""
        self._lost_lines += 1
        start_thread("output", self._keep_writing, self._restart)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                item = self._waiting[0]
                if isinstance(item, int):
                    self._waiting[0] = b""  # so that the gap cannot grow once it is counted
            try:
                self._deliver(item)
            finally:
                with self._changed:
                    self._waiting.popleft()
                    self._waiting_bytes -= 0 if isinstance(item, int) else len(item)
                    self._changed.notify_all()

    def _deliver(self, item: bytes | int) -> None:
        if isinstance(item, int):
            self._lost_lines += item
            item = b""
        if self._lost_lines:
            text = f"Dropped {self._lost_lines} lines of output that could not be written"
            line_end = b"\n" if self._is_mid_line else b""
            if not self._send(line_end + self._format_notice(text)):
                self._lost_lines = 0
        unsent = item if self._lost_lines else self._send(item)
        self._lost_lines += unsent.count(b"\n")

    @abstractmethod
    def _send(self, data: bytes) -> bytes:
        """Return what could not be written. Set `_is_mid_line` to have a notice end that line."""


class NonBlockingWriter(QueuedWriter):
    """To a descriptor."""

    def __init__(self, descriptor: int, format_notice: Callable[[str], bytes]) -> None:
        self._descriptor = descriptor
        super().__init__(format_notice)

    def _send(self, data: bytes) -> bytes:
        """Return what a full disk or a closed pipe refused."""
        while data:
            try:
                sent = os.write(self._descriptor, data)
            except BlockingIOError:  # another program has made the terminal non-blocking
                can_write(self._descriptor, None)
                continue
            except OSError:
                break
            self._is_mid_line = not data[:sent].endswith(b"\n")
            data = data[sent:]
        return data


def can_write(descriptor: int, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(None if seconds is None else seconds * 1000))


@atexit.register
def flush_outputs() -> None:
    for output in _outputs:
        output.flush()
