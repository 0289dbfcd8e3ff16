"""The limits that Linux's control groups put on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/sys/fs/cgroup")


def own_membership() -> str:
    file = Path("/proc/self/cgroup")
    return file.read_text() if file.exists() else ""


def total_memory() -> int:
    """The bytes of the machine, or of its container."""
    return min([psutil.virtual_memory().total, *memory_limits(ROOT, own_membership())])


def cpu_quotas(root: Path, membership: str) -> Iterator[int]:
    """The limits of this process's control groups, in cores."""
    for folder in _control_groups(root, membership):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((folder / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def memory_limits(root: Path, membership: str) -> Iterator[int]:
    """The limits of this process's control groups, in bytes."""
    for folder in _control_groups(root, membership):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((folder / file).read_text())


def _control_groups(root: Path, membership: str) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them."""
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (root / controllers / parent for parent in (group, *group.parents))
