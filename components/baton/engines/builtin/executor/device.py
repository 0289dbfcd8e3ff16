"""Which device and number type to use, and how many blocks fit on it."""

import re

import psutil
import torch

from baton.contract import StartError
from baton.engines.builtin.layers.fp8 import FP8, has_fp8
from baton.engines.builtin.options import BuiltinOptions
from baton.runtime.control_groups import total_memory

DEFAULT_CPU_POOL_BYTES = 2**30
_CUDA_CONTEXT_BYTES = 2**30  # what a process takes beside PyTorch's allocator, graphs included
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str) -> torch.device:
    """A GPU also becomes this thread's current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise StartError(f"--device is {name!r}; it must be auto, cpu, cuda or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartError(f"--device is {name}, but PyTorch {torch.__version__} sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def rank_devices(options: BuiltinOptions) -> list[str]:
    """The name of each rank's device."""
    first, size = choose_device(options.device), options.tensor_parallel_size
    if first.type == "cpu" or options.ranks_share_device:
        return [str(first)] * size
    if first.index + size > (count := torch.cuda.device_count()):
        raise StartError(
            f"--tensor-parallel-size is {size}, which takes the GPUs {first.index} to "
            f"{first.index + size - 1}, but PyTorch sees {count}; check CUDA_VISIBLE_DEVICES"
        )
    return [f"cuda:{first.index + rank}" for rank in range(size)]


def choose_dtype(name: str, checkpoint_dtype: str | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    return _DTYPES.get(checkpoint_dtype or "", torch.float32)


def choose_kv_dtype(name: str, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if name == "fp8" and not has_fp8(device):
        raise StartError(
            f"an FP8 cache needs compute capability 8.9, and {describe(device)} is older; remove "
            "--kv-cache-dtype, or kv_cache_config.dtype from the engine file"
        )
    return FP8 if name == "fp8" else dtype


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "cpu"


def pool_size(
    options: BuiltinOptions, device: torch.device, block_bytes: int, max_useful: int
) -> int:
    """Call it after the largest step has run, so that the memory for activations is taken.

    `max_useful` is as many blocks as a full batch could fill.
    """
    free_bytes = _free_bytes(options, device)
    if device.type == "cpu" or options.ranks_share_device:
        block_bytes *= options.tensor_parallel_size
    if options.num_blocks is not None:
        blocks = options.num_blocks
    elif device.type == "cuda":
        blocks = int(free_bytes * options.free_gpu_memory_fraction) // block_bytes
    else:
        blocks = min(max_useful, min(DEFAULT_CPU_POOL_BYTES, free_bytes // 2) // block_bytes)
    needed = max(blocks, 1) * block_bytes
    if needed > free_bytes or blocks < 1:
        raise StartError(
            f"the KV cache does not fit on {device}: it needs {needed / 2**30:,.2f} GiB, and "
            f"{free_bytes / 2**30:,.2f} GiB are left for this worker; lower --num-kv-blocks or "
            "--max-num-tokens, or use a smaller model"
        )
    return blocks


def check_host_memory(options: BuiltinOptions, num_ranks: int) -> None:
    """Refuse a host cache if that many ranks' shares do not fit in the memory that is left."""
    size = options.tensor_parallel_size
    # A container's own count of its use includes files that the kernel would evict.
    in_container = total_memory() - size * psutil.Process().memory_info().rss
    available = max(min(psutil.virtual_memory().available, in_container), 0)
    if options.host_cache_gb * 2**30 * num_ranks / size > available:
        raise StartError(
            f"--host-cache-gb is {options.host_cache_gb:g}, but this machine has "
            f"{available / 2**30:,.1f} GiB of memory available"
        )


def _free_bytes(options: BuiltinOptions, device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    # Workers on one card start side by side, so what is free now may be another's share.
    taken = torch.cuda.memory_reserved(device) + _CUDA_CONTEXT_BYTES
    return max(0, min(free, int(total * options.gpu_memory_share) - taken))
