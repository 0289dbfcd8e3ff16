"""The cores and GPUs that this process may hand out. Imports no torch."""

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


def find_hardware(environ: Mapping[str, str]) -> Hardware:
    membership = Path("/proc/self/cgroup")
    quotas = cpu_quotas(
        Path("/sys/fs/cgroup"), membership.read_text() if membership.exists() else ""
    )
    allowed = len(os.sched_getaffinity(0))
    # A second hardware thread on one core does not speed up a matrix product.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed, *quotas)
    return Hardware(cores, _gpus(environ))


def cpu_quotas(root: Path, membership: str) -> Iterator[int]:
    """The limits, in cores, of this process's control groups and of those above them."""
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (root / controllers / parent for parent in (group, *group.parents)):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    text = " ".join((folder / file).read_text() for file in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)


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
