"""The cores, GPUs and memory that this process may hand out. Imports no torch."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from baton.runtime.control_groups import ROOT, cpu_quotas, own_membership, total_memory
from baton.runtime.process import output_lines

_NVIDIA_SMI_SECONDS = 30


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    memory_bytes: int | None = None  # None for a machine that is only described


def find_hardware(environ: Mapping[str, str]) -> Hardware:
    quotas = cpu_quotas(ROOT, own_membership())
    allowed = len(os.sched_getaffinity(0))
    # A second hardware thread on one core does not speed up a matrix product.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed, *quotas)
    return Hardware(cores, _gpus(environ), total_memory())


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
