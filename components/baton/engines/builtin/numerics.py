"""Whether an engine can promise exact numerics, and what its bits depend on."""

import importlib.metadata
import logging
import platform
from typing import Any

import numpy as np
import torch

from baton.contract import Numerics, StartError
from baton.engines.builtin.executor.kv_cache import KVCacheSpec
from baton.engines.builtin.executor.self_check import chunks_give_the_same_bits
from baton.engines.builtin.models.model import Model

logger = logging.getLogger(__name__)

# A native family's kernels on a CPU are all Baton's, so there the check would only slow each start.
_CHECKED_DEVICES = ("cuda",)


def check_numerics(
    model: Model, spec: KVCacheSpec, *, require_exact: bool, expert_groups: int = 1
) -> Numerics:
    """Raise `StartError` if exact numerics are required and the device's kernels break them."""
    exact, device = model.backend.exact, _device_kind(model.device)
    if exact and (problem := _problem(model, spec, device)):
        if require_exact:
            raise StartError(
                f"--numerics exact: {problem}; use --numerics fast to serve without that promise"
            )
        logger.log(
            logging.WARNING if model.config.is_native else logging.INFO,
            "This engine is not exact, and reports its numerics as fast: %s. An answer may change "
            "with its batch. --numerics fast takes the faster kernels too",
            problem,
        )
        exact = False
    dtype = str(model.dtype).removeprefix("torch.")
    return Numerics(
        exact,
        device,
        dtype,
        **_versions(model),
        tensor_parallel_size=model.ranks.size,
        expert_parallel_size=expert_groups,
    )


def _problem(model: Model, spec: KVCacheSpec, device: str) -> str | None:
    needs_check = model.device.type in _CHECKED_DEVICES or not model.config.is_native
    if model.inexact_part or not needs_check or chunks_give_the_same_bits(model, spec):
        return model.inexact_part
    return (
        f"on {device} with PyTorch {torch.__version__}, a prompt gave other bits in chunks "
        "than whole, so some kernel's order of addition follows the size of the step"
    )


def _device_kind(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def _versions(model: Model) -> dict[str, Any]:
    versions = {"baton": _baton_version(), "torch": str(torch.__version__)}
    is_scaled = any(rope and rope.rope_type != "default" for rope in model.config.ropes)
    if is_scaled or not model.config.is_native:
        versions["transformers"] = importlib.metadata.version("transformers")
    if model.device.type == "cuda":
        import triton  # a machine without a GPU may lack it

        versions |= {"triton": triton.__version__, "cuda": str(torch.version.cuda)}
    else:
        versions["numpy"] = np.__version__  # for sampling's noise
    return versions


def _baton_version() -> str:
    try:
        return importlib.metadata.version("baton-llm")
    except importlib.metadata.PackageNotFoundError:  # a checkout on PYTHONPATH
        return "unknown"
