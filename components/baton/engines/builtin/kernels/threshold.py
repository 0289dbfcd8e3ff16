"""The least logit that top-k and top-p keep, found by bisection instead of a sort."""

import torch
import triton
import triton.language as tl

_TILE = 8192
# How many leading bits of a float32 tell two values of each type apart.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}


def least_kept_logit(logits: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """`limits` has a row of (temperature, top_k, top_p, ...) for each row of `logits`."""
    rows, width = logits.shape
    thresholds = limits.new_empty(rows, 1)
    tile, bits = min(_TILE, triton.next_power_of_2(width)), _SIGNIFICANT_BITS[logits.dtype]
    # The order of a sum follows the type of what is loaded, and that type follows the batch.
    _least_kept[(rows,)](
        logits.float(), limits, thresholds, limits.stride(0), width, tile, bits, num_warps=16
    )
    return thresholds


@triton.jit
def _value_of(rank: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The float whose place among all floats of BITS leading bits is `rank`."""
    half: tl.constexpr = 1 << (BITS - 1)
    magnitude = tl.where(rank >= half, rank - half, half - 1 - rank) << (32 - BITS)
    size = tl.minimum(magnitude, 0x7F800000).to(tl.int32).to(tl.float32, bitcast=True)  # no NaN
    return tl.where(rank >= half, size, -size)


@triton.jit
def _weight_from(
    row: tl.tensor,
    threshold: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The number, or the unnormalized probability, of the logits that reach `threshold`."""
    sums = tl.zeros((TILE,), tl.float32)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        values = tl.load(row + columns, columns < WIDTH, -float("inf"))
        sums += tl.where(
            values >= threshold, tl.exp((values - row_max) * scale) if BY_MASS else 1.0, 0.0
        )
    return tl.sum(sums)


@triton.jit
def _highest_threshold(
    row: tl.tensor,
    target: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps a weight of `target`, one bit of its rank at a time."""
    rank = tl.zeros((), tl.int64)
    bit = rank + (1 << (BITS - 1))
    for _ in range(BITS):
        kept = _weight_from(row, _value_of(rank + bit, BITS), row_max, scale, BY_MASS, WIDTH, TILE)
        rank += tl.where(kept >= target, bit, 0)
        bit >>= 1
    return _value_of(rank, BITS)


@triton.jit
def _least_kept(
    logits: tl.tensor,
    limits: tl.tensor,
    thresholds: tl.tensor,
    LIMITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * WIDTH
    scale = 1 / tl.load(limits + index * LIMITS)
    top_k, top_p = tl.load(limits + index * LIMITS + 1), tl.load(limits + index * LIMITS + 2)
    maxima = tl.full((TILE,), -float("inf"), tl.float32)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        maxima = tl.maximum(maxima, tl.load(row + columns, columns < WIDTH, -float("inf")))
    row_max = tl.max(maxima)
    threshold = tl.full((), -float("inf"), tl.float32)
    if top_k < WIDTH:
        threshold = _highest_threshold(row, top_k, row_max, scale, False, WIDTH, TILE, BITS)
    if top_p < 1:
        target = top_p * _weight_from(row, threshold, row_max, scale, True, WIDTH, TILE)
        threshold = _highest_threshold(row, target, row_max, scale, True, WIDTH, TILE, BITS)
    tl.store(thresholds + index, threshold)
