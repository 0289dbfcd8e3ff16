"""How the kernels of a step are launched, and what the GPU offers them."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


class Limits(NamedTuple):
    num_sms: int
    shared_memory: int  # the bytes that one program may take
    early_launch: bool  # programmatic dependent launch, which came with Hopper


@functools.cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":  # Triton's interpreter, which takes the tilings of an H100
        return Limits(132, 227 * 1024, False)
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Limits(gpu.multi_processor_count, shared_bytes, gpu.major >= 9)


@functools.cache
def launch_options(device: torch.device) -> dict[str, bool]:
    """For a kernel that begins with `wait_for_inputs`.

    The compiler must not fuse products with sums, since it would choose others in each variant.
    """
    early = limits(device).early_launch
    return {"EARLY_LAUNCH": early, "launch_pdl": early, "enable_fp_fusion": False}


def side_by_side(device: torch.device, main: Callable[[], None], side: Callable[[], None]) -> None:
    """Launch two independent pieces of work on a stream each. Later work waits for both."""
    if device.type != "cuda":
        side()
        main()
        return
    main_stream = torch.cuda.current_stream()
    side_stream = _side_stream(device, threading.get_ident())
    side_stream.wait_stream(main_stream)
    with torch.cuda.stream(side_stream):
        side()
    main()
    main_stream.wait_stream(side_stream)


@functools.cache
def _side_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    """One for each engine's thread, since it joins any graph that the thread is capturing.

    Its programs get the first free places, or they would wait until the others have ended.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


@triton.jit
def wait_for_inputs(EARLY_LAUNCH: tl.constexpr) -> None:
    """Wait until the kernel before has ended, and let the next one start.

    That hides the next one's launch. Every program must call this before it returns, writes, or
    reads what a kernel has written.
    """
    if EARLY_LAUNCH:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start to load the 128-byte lines at these addresses into the L2 cache."""
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
