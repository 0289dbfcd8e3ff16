"""Adds the ranks' parts of a tensor from the first to the last."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div

_TILE = 1024


def ordered_sum(parts: torch.Tensor) -> torch.Tensor:
    """It follows a collective, which is no kernel of Baton's, so it is not launched early."""
    total = torch.empty_like(parts[0])
    _ordered_sum[(ceil_div(total.numel(), _TILE),)](parts, total, total.numel(), len(parts), _TILE)
    return total


@triton.jit
def _ordered_sum(
    parts: tl.tensor, total: tl.tensor, size: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    pointers, exists = parts + offsets, offsets < size
    acc = tl.load(pointers, exists).to(tl.float32)
    for _ in tl.static_range(1, COUNT):
        pointers += size
        acc += tl.load(pointers, exists).to(tl.float32)
    tl.store(total + offsets, acc, exists)
