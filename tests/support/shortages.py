"""A disk that is really full, and a process that really has no descriptor left."""

import contextlib
import ctypes
import errno
import os
import resource

import pytest

_CLONE_NEWNS = 0x20000
_MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x4000, 0x40000, 2
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def small_disk(folder, megabytes=8):
    """A tmpfs that only this thread, and the threads and processes that it starts, can see."""
    folder.mkdir()
    home, here = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY), os.open(".", os.O_RDONLY)
    try:
        if _libc.unshare(_CLONE_NEWNS) != 0:
            reason = f"a mount namespace needs root ({os.strerror(ctypes.get_errno())})"
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
        assert _libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None) == 0
        size = f"size={megabytes}m,mode=700".encode()
        assert _libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, size) == 0
        try:
            yield folder
        finally:
            _libc.umount2(os.fsencode(folder), _MNT_DETACH)
            # Refused while a thread that began here lives. The copy is then as good as the old.
            _libc.setns(home, _CLONE_NEWNS)
            os.fchdir(here)
    finally:
        os.close(home)
        os.close(here)


@contextlib.contextmanager
def full_disk(folder):
    path = folder / "filler"
    try:
        with path.open("wb", buffering=0) as filler, pytest.raises(OSError, match="No space") as e:
            _fill(filler)
        assert e.value.errno == errno.ENOSPC
        yield
    finally:
        path.unlink()


def _fill(file):
    for _ in range(2**14):  # far more than a small disk takes, and no harm to a large one
        file.write(bytes(4096))


@contextlib.contextmanager
def no_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
