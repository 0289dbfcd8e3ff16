"""A small file system of a test's own, which it can really fill."""

import contextlib
import errno
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

_NEEDS_ROOT = "a small disk needs the right to mount a file system"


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
            for _ in range(1024):
                file.write(bytes(2**20))
        raise AssertionError(f"{folder} is not on a small disk")
    except OSError as error:
        assert error.errno == errno.ENOSPC
        yield
    finally:
        filler.unlink()
