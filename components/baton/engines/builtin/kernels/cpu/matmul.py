"""A matrix product in which each output adds its terms one after the other, in float32."""

import torch
from torch.nn import functional

from baton.arithmetic import ceil_div
from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.cpu.program import Pointer, Program
from baton.engines.builtin.kernels.cpu.target import TARGET
from baton.engines.builtin.kernels.cpu.values import Value

# A tile's sums fill three quarters of the registers, and its weights most of the rest.
_TILE_ROWS = 6
PANEL = TARGET.lanes * TARGET.registers // 8  # outputs whose weights lie side by side
_BLOCK_ROWS = 16 * _TILE_ROWS
_MAX_BLOCK_PANELS = 32
_BLOCKS_PER_THREAD = 4  # so that a thread which starts late still finds its share
_CACHE_LINE_BYTES = 64


def pack(weight: torch.Tensor) -> torch.Tensor:
    """`[output, input]` as `[panel, input, output]`, so that a product reads it front to back."""
    padded = functional.pad(weight, (0, 0, 0, -weight.shape[-2] % PANEL))
    return torch.unflatten(padded, -2, (-1, PANEL)).mT.contiguous()


def row_blocks(counts: list[int]) -> torch.Tensor:
    """For a stack of weights, each of which takes the next that many rows."""
    blocks, start = [], 0
    for index, count in enumerate(counts):
        end = start + count
        blocks += [(row, end, index) for row in range(start, end, _BLOCK_ROWS)]
        start = end
    return torch.tensor(blocks)


def matmul(
    rows: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    blocks: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result has whole panels, and so must `bias`. A stack of weights needs `row_blocks`."""
    (num_rows, row_size), (num_panels, input_size, _) = rows.shape, packed.shape[-3:]
    assert row_size == input_size and packed.ndim == (3 if blocks is None else 4)
    output = rows.new_empty(num_rows, num_panels * PANEL)
    wanted_blocks = _BLOCKS_PER_THREAD * torch.get_num_threads()
    block_panels = min(ceil_div(num_panels, wanted_blocks), _MAX_BLOCK_PANELS)
    num_blocks = ceil_div(num_rows, _BLOCK_ROWS) if blocks is None else len(blocks)
    _matmul(
        num_blocks * ceil_div(num_panels, block_panels),
        *(rows.float().contiguous(), packed, bias, blocks, output),
        *(num_rows, num_panels, input_size, block_panels),
    )
    return output


@Kernel
def _matmul(
    program: Program,
    rows: Pointer,
    packed: Pointer,
    bias: Pointer | None,
    blocks: Pointer | None,
    output: Pointer,
    num_rows: Value,
    num_panels: Value,
    input_size: Value,
    block_panels: Value,
) -> None:
    blocks_across = (num_panels + block_panels - 1) // block_panels
    block, first_panel = program.id // blocks_across, program.id % blocks_across * block_panels
    first_row, last_end = block * _BLOCK_ROWS, num_rows
    if blocks is not None:
        first_row, last_end, index = ((blocks + block * 3 + column).load() for column in range(3))
        packed += index * num_panels * PANEL * input_size
        bias = None if bias is None else bias + index * num_panels * PANEL
    end_row = (first_row + _BLOCK_ROWS).at_most(last_end)
    num_tiles = (end_row - first_row + _TILE_ROWS - 1) // _TILE_ROWS
    # Each tile prefetches its share of the next panel, so that memory is read all the while.
    prefetch_step = (num_tiles + PANEL - 1) // num_tiles

    def multiply(tile: Value, height: int, panel: Value) -> None:
        tile_rows = [first_row + tile * _TILE_ROWS + row for row in range(height)]
        sums = [program.variable(program.full(0, PANEL)) for _ in tile_rows]
        weights = packed + panel * input_size * PANEL
        for k in program.range(0, input_size):
            upcoming = weights + input_size * PANEL + (tile * input_size + k) * prefetch_step
            for line in range(0, PANEL, _CACHE_LINE_BYTES // packed.dtype.itemsize):
                (upcoming + line).prefetch()
            factors = (weights + k * PANEL).load(PANEL)
            for total, row in zip(sums, tile_rows, strict=True):
                total.value = factors.multiply_add(
                    (rows + row * input_size + k).load(), total.value
                )
        for total, row in zip(sums, tile_rows, strict=True):
            if bias is not None:
                total.value += (bias + panel * PANEL).load(PANEL)
            (output + (row * num_panels + panel) * PANEL).store(total.value)

    for panel in program.range(first_panel, (first_panel + block_panels).at_most(num_panels)):
        for tile in program.range(0, num_tiles):
            rows_left = (end_row - first_row - tile * _TILE_ROWS).at_most(_TILE_ROWS)
            for height in range(1, _TILE_ROWS + 1):
                with program.when(rows_left.equals(height)):
                    multiply(tile, height, panel)
