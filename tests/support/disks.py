"""A small file system of a test's own, which it can really fill."""

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

_NEEDS_ROOT = "a small disk needs the right to mount a file system"
_SETTLING_SECONDS = 0.1


@contextlib.contextmanager
def small_disk(folder, mebibytes):
    options = f"size={mebibytes}m,mode=700"
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True, capture_output=True
    )
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@functools.cache
def can_mount():
    """In CI it fails the test in place of saying no, which would hide a failure."""
    with (
        contextlib.suppress(OSError, subprocess.CalledProcessError),
        tempfile.TemporaryDirectory() as folder,
        small_disk(folder, 1),
    ):
        return True
    if os.environ.get("CI") == "true":
        pytest.fail(_NEEDS_ROOT)
    return False


def skip_unless_can_mount():
    if not can_mount():
        pytest.skip(_NEEDS_ROOT)


@contextlib.contextmanager
def filled(folder):
    """Only for a folder on a `small_disk`."""
    filler = Path(folder, "filler")
    try:
        with filler.open("wb", buffering=0) as file:
            # Another process may hold space for a moment, as a supervisor does that tries to
            # take its reserve. So the disk counts as full only if it still is a little later.
            while True:
                _write_until_full(file)
                time.sleep(_SETTLING_SECONDS)
                if not shutil.disk_usage(folder).free:
                    break
        yield
    finally:
        filler.unlink()


def _write_until_full(file):
    with pytest.raises(OSError) as raised:
        for _ in range(1024):
            file.write(bytes(2**20))
    assert raised.value.errno == errno.ENOSPC
