"""The disk space and descriptors that a supervisor needs to start a process."""

import contextlib
import os
import tempfile

from baton.errors import BatonError
from baton.runtime.state import StateDir

_START_BYTES = 2**16  # for a record and the entries in discovery
_START_DESCRIPTORS = 8
_RESERVE_BYTES = 2**21
_RESERVE_DESCRIPTORS = 32


def resource_shortage(state_dir: StateDir) -> str | None:
    """What would keep a process from starting now. It tries for real, so quotas count."""
    try:
        _occupy(state_dir, _START_BYTES, _START_DESCRIPTORS).close()
    except OSError as error:
        return f"cannot write to {state_dir.path}: {error.strerror}"
    except BatonError as error:
        return str(error)
    return None


class ResourceReserve:
    """Disk space and descriptors that are held back, and released when a start needs them."""

    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self._held: contextlib.ExitStack | None = None

    def fill(self) -> None:
        if self._held is None:
            with contextlib.suppress(OSError, BatonError):
                self._held = _occupy(self._state_dir, _RESERVE_BYTES, _RESERVE_DESCRIPTORS)
            if self._held is not None and resource_shortage(self._state_dir):
                self.release()

    def release(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None


def _occupy(state_dir: StateDir, size: int, descriptors: int) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=state_dir.members))
        os.posix_fallocate(file.fileno(), 0, size)
        for _ in range(descriptors - 1):
            stack.callback(os.close, os.dup(file.fileno()))
        return stack.pop_all()
