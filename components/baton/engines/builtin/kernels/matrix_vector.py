"""A matrix times one row. It streams the matrix faster than `matmul`, but adds in another order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs


class Tiling(NamedTuple):
    outputs: int
    inputs: int
    warps: int


TILING = Tiling(outputs=1, inputs=2048, warps=8)


def matrix_vector(
    row: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    outputs, inputs = weight.shape
    result = row.new_empty(1, outputs)
    _matrix_vector[(triton.cdiv(outputs, TILING.outputs),)](
        row,
        weight,
        bias,
        result,
        outputs,
        inputs,
        TILING.outputs,
        TILING.inputs,
        num_warps=TILING.warps,
        **launch_options(row.device),
    )
    return result


@triton.jit
def _matrix_vector(
    row: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    outputs = tl.program_id(0).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    output_mask = outputs < OUTPUTS
    acc = tl.zeros((OUTPUT_TILE, INPUT_TILE), tl.float32)
    for start in range(0, INPUTS, INPUT_TILE):
        inputs = start + tl.arange(0, INPUT_TILE)[None, :]
        input_mask = inputs < INPUTS
        weight_ptrs = weight + outputs[:, None] * INPUTS + inputs
        weights = tl.load(
            weight_ptrs, input_mask & output_mask[:, None], 0.0, eviction_policy="evict_first"
        )
        values = tl.load(row + inputs, input_mask, 0.0)
        acc = tl.fma(weights.to(tl.float32), values.to(tl.float32), acc)
    sums = tl.sum(acc, 1)
    if bias is not None:
        sums += tl.load(bias + outputs, output_mask, 0.0).to(tl.float32)
    tl.store(result + outputs, sums, output_mask)
