"""Log probabilities. PyTorch's kernel orders a row's sum by the row's address and number type."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2

_TILE = 8192


def log_softmax(logits: torch.Tensor) -> torch.Tensor:
    rows, width = logits.shape
    result = logits.new_empty((rows, width), dtype=torch.float32)
    _log_softmax[(rows,)](logits, result, width, min(_TILE, next_power_of_2(width)), num_warps=16)
    return result


@triton.jit
def _load(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < WIDTH, -float("inf")).to(tl.float32)


@triton.jit
def _log_softmax(
    logits: tl.tensor, result: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    offset, steps = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, TILE)
    maxima = tl.full((TILE,), -float("inf"), tl.float32)
    for start in range(0, WIDTH, TILE):
        maxima = tl.maximum(maxima, _load(logits + offset, start + steps, WIDTH))
    row_max = tl.max(maxima)
    sums = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        sums += tl.exp(_load(logits + offset, start + steps, WIDTH) - row_max)
    log_sum = tl.log(tl.sum(sums))
    for start in range(0, WIDTH, TILE):
        columns = start + steps
        values = _load(logits + offset, columns, WIDTH) - row_max - log_sum
        tl.store(result + offset + columns, values, columns < WIDTH)
