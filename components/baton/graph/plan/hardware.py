"""The cores, GPUs and memory that this process may hand out. Imports no torch."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton.runtime.process import output_lines

_NVIDIA_SMI_SECONDS = 30


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    memory_bytes: int | None = None  # None for a machine that is only described


def find_hardware(environ: Mapping[str, str]) -> Hardware:
    root, file = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    membership = file.read_text() if file.exists() else ""
    allowed = len(os.sched_getaffinity(0))
    # A second hardware thread on one core does not speed up a matrix product.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed, *cpu_quotas(root, membership))
    memory = min([psutil.virtual_memory().total, *memory_limits(root, membership)])
    return Hardware(cores, _gpus(environ), memory)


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


def listed_gpus(visible_devices: str) -> tuple[str, ...]:
    """Like CUDA, stop at the first entry that names no device."""
    names = (name.strip() for name in visible_devices.split(","))
    return tuple(
        itertools.takewhile(lambda n: n.isdigit() or n.startswith(("GPU-", "MIG-")), names)
    )


def _gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    if "CUDA_VISIBLE_DEVICES" in environ:
        return listed_gpus(environ["CUDA_VISIBLE_DEVICES"])
    lines = output_lines(["nvidia-smi", "--list-gpus"], _NVIDIA_SMI_SECONDS, environ)
    count = sum(line.startswith("GPU ") for line in lines)
    return tuple(map(str, range(count)))
