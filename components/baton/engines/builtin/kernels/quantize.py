"""Rounds each token's activations to FP8, with a scale that depends on that token alone."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.layers.fp8 import FP8, FP8_MAX, Fp8Weight, Weight

_FP8_MAX = tl.constexpr(FP8_MAX)


class Operands(NamedTuple):
    """Those of a product, as its kernel takes them. Only FP8 has scales."""

    rows: torch.Tensor
    weight: torch.Tensor
    row_scales: torch.Tensor | None = None
    weight_scales: torch.Tensor | None = None
    num_blocks: int = 1  # of inputs, each with its own scales for the weight


def operands(rows: torch.Tensor, weight: Weight) -> Operands:
    if not isinstance(weight, Fp8Weight):
        return Operands(rows, weight)
    values, scales = quantize_rows(rows)
    return Operands(values, weight.values, scales, weight.scales, weight.num_blocks)


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A row's largest number becomes FP8's largest, so an outlier loses nothing."""
    num_rows, width = rows.shape
    values = rows.new_empty(rows.shape, dtype=FP8)
    scales = rows.new_empty((num_rows, 1), dtype=torch.float32)
    tile = next_power_of_2(width)
    _quantize_rows[(num_rows,)](
        rows,
        values,
        scales,
        rows.stride(0),
        width,
        tile,
        num_warps=min(max(tile // 512, 4), 16),
        **launch_options(rows.device),
    )
    return values, scales


@triton.jit
def _quantize_rows(
    rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row = tl.load(rows + index * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(row)), 2.0**-60)
    tl.store(values + index * WIDTH + columns, row * tl.div_rn(_FP8_MAX, largest), columns < WIDTH)
    tl.store(scales + index, largest * (1 / _FP8_MAX))
