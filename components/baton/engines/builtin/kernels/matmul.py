"""A matrix product that adds along its inputs in order, into one float32 sum for each output.

An output's bits then depend on its row and its weights alone, and not on the tiling.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.arithmetic import ceil_div
from baton.engines.builtin.kernels.launch import launch_options, limits, prefetch, wait_for_inputs
from baton.engines.builtin.kernels.quantize import operands
from baton.engines.builtin.layers.fp8 import BLOCK_SIZE, Weight

FEW_ROWS = 32  # up to here a product only has to stream its weight from memory


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int

    def num_programs(self, num_rows: int, num_outputs: int) -> int:
        return ceil_div(num_rows, self.rows) * ceil_div(num_outputs, self.outputs)


_FLOAT32_TILING = Tiling(32, 32, 32)
_MANY_ROWS = (Tiling(64, 32, 128), Tiling(64, 64, 128), Tiling(64, 128, 64), Tiling(128, 128, 64))
_MAX_STAGES = 10
_SPARE_SHARED_MEMORY = 16 * 1024
_ROW_ALIGNMENT = 16  # bytes, for tensor descriptors


def matmul(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    (num_rows, num_inputs), num_outputs = rows.shape, weight.shape[0]
    result = rows.new_empty(num_rows, num_outputs)
    rows, weight, row_scales, weight_scales, num_blocks = operands(rows, weight)
    if missing := -num_inputs % (_ROW_ALIGNMENT // rows.itemsize):
        rows, weight = functional.pad(rows, (0, missing)), functional.pad(weight, (0, missing))
    has_blocks = num_blocks > 1
    tiling, stages = _choose_tiling(num_rows, num_outputs, rows.itemsize, has_blocks, rows.device)
    _matmul[(ceil_div(num_rows, tiling.rows), ceil_div(num_outputs, tiling.outputs))](
        TensorDescriptor.from_tensor(rows, [tiling.rows, tiling.inputs]),
        TensorDescriptor.from_tensor(weight, [tiling.outputs, tiling.inputs]),
        row_scales,
        weight_scales,
        bias,
        result,
        weight,
        num_rows,
        num_outputs,
        num_inputs,
        num_blocks,
        *tiling,
        # A block's own sum doubles the registers that a tile takes.
        num_warps=8 if has_blocks and tiling.rows > 64 else 4,
        num_stages=stages,
        **launch_options(rows.device),
    )
    return result


@functools.cache
def _choose_tiling(
    num_rows: int, num_outputs: int, itemsize: int, has_blocks: bool, device: torch.device
) -> tuple[Tiling, int]:
    """The smallest tiles that leave each program a multiprocessor, and the depth of their loads."""
    if itemsize == 4:
        return _FLOAT32_TILING, 2
    num_sms, shared_memory, _ = limits(device)
    if num_rows <= FEW_ROWS:
        tiling = Tiling(16 if num_rows <= 16 else 32, 64, 128)
    else:
        fitting = (t for t in _MANY_ROWS if t.num_programs(num_rows, num_outputs) <= num_sms)
        tiling = next(fitting, _MANY_ROWS[-1 if num_rows > _MANY_ROWS[-2].rows else -2])
    programs_per_sm = 1 if tiling.num_programs(num_rows, num_outputs) <= num_sms else 2
    if itemsize == 1:
        factor = 4 if tiling.rows == 16 and programs_per_sm == 1 else 2
        tiling = tiling._replace(inputs=BLOCK_SIZE if has_blocks else factor * tiling.inputs)
    stage_bytes = (tiling.rows + tiling.outputs) * tiling.inputs * itemsize
    stages = (shared_memory - _SPARE_SHARED_MEMORY) // programs_per_sm // stage_bytes
    return tiling, min(max(stages, 2), _MAX_STAGES)


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    rows: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    row_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    weight_start: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    first_row, first_output = tl.program_id(0) * ROW_TILE, tl.program_id(1) * OUTPUT_TILE
    if EARLY_LAUNCH and ROW_TILE < 64:
        # Memory is idle during the small kernel before this one, so the weight starts to stream.
        ahead = tl.minimum(first_output + tl.arange(0, OUTPUT_TILE), num_outputs - 1)
        lines = tl.minimum(tl.arange(0, 8) * (64 if row_scales is None else 128), num_inputs - 1)
        prefetch(weight_start + ahead.to(tl.int64)[:, None] * num_inputs + lines[None, :])
    wait_for_inputs(EARLY_LAUNCH)
    # The fastest instructions want 64 rows in their left operand, which only the weight may have.
    TRANSPOSED: tl.constexpr = ROW_TILE < 64
    if TRANSPOSED:
        acc = tl.zeros((OUTPUT_TILE, ROW_TILE), tl.float32)
    else:
        acc = tl.zeros((ROW_TILE, OUTPUT_TILE), tl.float32)
    weight_rows = tl.minimum(first_output + tl.arange(0, OUTPUT_TILE), num_outputs - 1)
    for start in range(0, num_inputs, INPUT_TILE):
        row_tile, weight_tile = rows.load([first_row, start]), weight.load([first_output, start])
        block = start // INPUT_TILE
        acc = multiply(
            row_tile, weight_tile, acc, weight_scales, weight_rows, block, NUM_BLOCKS, TRANSPOSED
        )
    if TRANSPOSED:
        acc = tl.trans(acc)
    row_indices = (first_row + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
    outputs = first_output + tl.arange(0, OUTPUT_TILE)[None, :]
    if row_scales is not None:
        factors = tl.load(row_scales + row_indices, row_indices < num_rows, 0.0)
        acc = scaled(acc, factors, weight_scales, weight_rows, NUM_BLOCKS)
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < num_outputs, 0.0).to(tl.float32)
    mask = (row_indices < num_rows) & (outputs < num_outputs)
    tl.store(result + row_indices * num_outputs + outputs, acc, mask)


@triton.jit
def multiply(
    rows: tl.tensor,
    weight: tl.tensor,
    acc: tl.tensor,
    weight_scales: tl.tensor,
    weight_rows: tl.tensor,
    block: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Add the products of a tile of inputs to `acc`. If the weight has blocks, a tile is one."""
    start = acc if NUM_BLOCKS == 1 else tl.zeros_like(acc)
    if TRANSPOSED:
        total = tl.dot(weight, tl.trans(rows), start, input_precision="ieee")
    else:
        total = tl.dot(rows, tl.trans(weight), start, input_precision="ieee")
    if NUM_BLOCKS > 1:
        factors = tl.load(weight_scales + weight_rows * NUM_BLOCKS + block)
        total = tl.fma(total, tl.expand_dims(factors, 1 if TRANSPOSED else 0), acc)
    return total


@triton.jit
def scaled(
    acc: tl.tensor,
    row_scales: tl.tensor,
    weight_scales: tl.tensor,
    weight_rows: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
) -> tl.tensor:
    """The `[row, output]` sums of FP8 products, with the scales that `multiply` has not applied."""
    factors = tl.load(weight_scales + weight_rows)[None, :] if NUM_BLOCKS == 1 else 1.0
    return acc * factors * row_scales  # in the order of `torch._scaled_mm`
