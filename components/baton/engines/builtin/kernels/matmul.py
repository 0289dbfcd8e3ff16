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


def matmul(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    (num_rows, num_inputs), num_outputs = rows.shape, len(weight)
    if missing := -num_inputs % (_ROW_ALIGNMENT // rows.itemsize):
        rows, weight = functional.pad(rows, (0, missing)), functional.pad(weight, (0, missing))
    tiling, stages = _choose_tiling(num_rows, num_outputs, rows.itemsize, rows.device)
    result = rows.new_empty(num_rows, num_outputs)
    _matmul[(ceil_div(num_rows, tiling.rows), ceil_div(num_outputs, tiling.outputs))](
        TensorDescriptor.from_tensor(rows, [tiling.rows, tiling.inputs]),
        TensorDescriptor.from_tensor(weight, [tiling.outputs, tiling.inputs]),
        bias,
        result,
        weight,
        num_rows,
        num_outputs,
        num_inputs,
        *tiling,
        num_stages=stages,
        **launch_options(rows.device),
    )
    return result


@functools.cache
def _choose_tiling(
    num_rows: int, num_outputs: int, itemsize: int, device: torch.device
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
    stage_bytes = (tiling.rows + tiling.outputs) * tiling.inputs * itemsize
    stages = (shared_memory - _SPARE_SHARED_MEMORY) // programs_per_sm // stage_bytes
    return tiling, min(max(stages, 2), _MAX_STAGES)


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    rows: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    result: tl.tensor,
    weight_start: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    first_row, first_output = tl.program_id(0) * ROW_TILE, tl.program_id(1) * OUTPUT_TILE
    if EARLY_LAUNCH and ROW_TILE < 64:
        # Memory is idle during the small kernel before this one, so the weight starts to stream.
        ahead = tl.minimum(first_output + tl.arange(0, OUTPUT_TILE), num_outputs - 1)
        lines = tl.minimum(tl.arange(0, 8) * 64, num_inputs - 1)
        prefetch(weight_start + ahead.to(tl.int64)[:, None] * num_inputs + lines[None, :])
    wait_for_inputs(EARLY_LAUNCH)
    # The fastest instructions want 64 rows in their left operand, which only the weight may have.
    TRANSPOSED: tl.constexpr = ROW_TILE < 64
    if TRANSPOSED:
        acc = tl.zeros((OUTPUT_TILE, ROW_TILE), tl.float32)
    else:
        acc = tl.zeros((ROW_TILE, OUTPUT_TILE), tl.float32)
    for start in range(0, num_inputs, INPUT_TILE):
        row_tile, weight_tile = rows.load([first_row, start]), weight.load([first_output, start])
        if TRANSPOSED:
            acc = tl.dot(weight_tile, tl.trans(row_tile), acc, input_precision="ieee")
        else:
            acc = tl.dot(row_tile, tl.trans(weight_tile), acc, input_precision="ieee")
    if TRANSPOSED:
        acc = tl.trans(acc)
    row_indices = (first_row + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
    outputs = first_output + tl.arange(0, OUTPUT_TILE)[None, :]
    if bias is not None:
        acc += tl.load(bias + outputs, outputs < num_outputs, 0.0).to(tl.float32)
    mask = (row_indices < num_rows) & (outputs < num_outputs)
    tl.store(result + row_indices * num_outputs + outputs, acc, mask)
