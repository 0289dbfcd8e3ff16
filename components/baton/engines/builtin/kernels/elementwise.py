"""The element-wise steps of a layer, each fused into one pass over memory."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div, next_power_of_2
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.layers.activation import Activation

_GATE_TILE = 1024


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    rows, width = residual.shape
    output = torch.empty_like(residual)
    tile = next_power_of_2(width)
    _add_rms_norm[(rows,)](
        residual,
        update,
        weight,
        output,
        eps,
        width,
        tile,
        num_warps=8 if tile >= 2048 else 4,
        **launch_options(residual.device),
    )
    return output


def activate_and_mul(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    _activate_and_mul[(rows, ceil_div(width, _GATE_TILE))](
        gate_up, output, width, _GATE_TILE, *activation, **launch_options(gate_up.device)
    )
    return output


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    columns = tl.arange(0, TILE)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(residual + offsets, mask, 0.0)
    scale = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, mask, 0.0)
    row32 = row.to(tl.float32)
    tl.store(output + offsets, row32 * tl.rsqrt(tl.sum(row32 * row32) / WIDTH + eps) * scale, mask)
    if update is not None:
        tl.store(residual + offsets, row, mask)


@triton.jit
def _activate_and_mul(
    gate_up: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, activated(gate, up, SLOPE, CUBIC, OFFSET, LIMIT), mask)


@triton.jit
def activated(
    gate: tl.tensor,
    up: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The constants are the fields of an `Activation`."""
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    if OFFSET != 0:
        up += OFFSET
    exponent = gate * SLOPE
    if CUBIC != 0:
        exponent += gate * gate * gate * CUBIC
    return gate * tl.sigmoid(exponent) * up
