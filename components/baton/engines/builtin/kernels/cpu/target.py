"""The instructions that kernels are compiled for.

PyTorch's choice is followed, so `ATEN_CPU_CAPABILITY` restricts its kernels and ours alike.
"""

import platform
from typing import NamedTuple

import torch


class Target(NamedTuple):
    cpu: str  # as LLVM names it
    lanes: int  # of float32 in a vector register
    registers: int
    has_float16: bool = True  # instructions that convert it


_X86 = {"AVX512": Target("x86-64-v4", 16, 32), "AVX2": Target("x86-64-v3", 8, 16)}

if platform.machine() == "x86_64":
    TARGET = _X86.get(torch.backends.cpu.get_cpu_capability(), Target("x86-64", 4, 16, False))
else:
    TARGET = Target("generic", 4, 32)
