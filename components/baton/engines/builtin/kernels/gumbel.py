"""The kernel behind `sampling.noise.add_gumbel_noise`, which explains the arithmetic."""

import torch
import triton
import triton.language as tl

_TILE = 2048


def add_gumbel_noise(scores: torch.Tensor, keys: torch.Tensor) -> None:
    """`keys` holds two 32-bit words for each row."""
    rows, width = scores.shape
    _add_noise[(rows, triton.cdiv(width, _TILE))](scores, keys, width, _TILE)


@triton.jit
def _mix_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _add_noise(scores: tl.tensor, keys: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    low = tl.load(keys + 2 * row).to(tl.uint32, bitcast=True)
    high = tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True)
    bits = _mix_bits(_mix_bits(columns.to(tl.uint32) ^ low) ^ high)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # log(1 - u) loses a small u to rounding, and the small ones are those that win.
    series = uniform * (1 + uniform * (1 / 2 + uniform / 3))
    exponential = tl.where(uniform < 0.01, series, -tl.log(1 - uniform))
    score_ptrs = scores + row * WIDTH + columns
    tl.store(
        score_ptrs, tl.load(score_ptrs, columns < WIDTH, 0.0) - tl.log(exponential), columns < WIDTH
    )
