"""File locks as proof of life: the kernel ends one with its process, however that dies."""

import fcntl
import os
import time
from pathlib import Path

from baton.errors import BatonError

_PROBE_SECONDS = 0.2  # `is_held` takes a lock for a moment, which must not turn a claimant away


def hold(path: Path, *, wait: bool = False) -> bool:
    """Take a lock for the rest of this process's life. Return whether that succeeded."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _PROBE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(descriptor)
                return False
            time.sleep(0.01)
        else:
            return True


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        raise BatonError(f"cannot read {path}; act as the user who started the graph") from None
    return False


class PinnedPath:
    """Tells whether a path still leads to the same file or folder, for this process's life."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # While it is open, no new file can get its inode number.
        self._status = os.fstat(os.open(path, os.O_PATH))

    def is_unchanged(self) -> bool:
        try:
            return os.path.samestat(self._status, self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # this does not prove that it is gone
            return True


def keep_from_cleaners(folder: Path) -> None:
    """systemd-tmpfiles spares a locked folder. The lock lasts as long as this process."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
