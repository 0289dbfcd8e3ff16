"""The inner loop that both attention kernels share: a running softmax over paged keys."""

import math

import torch
import triton
import triton.language as tl


def page_constants(qkv: torch.Tensor, pages: torch.Tensor) -> dict[str, int | float]:
    """The compile-time arguments that describe one layer of the cache."""
    _, _, kv_heads, block_size, head_dim = pages.shape
    return {
        "BLOCK_STRIDE": pages.stride(0),
        "BLOCK_SIZE": block_size,
        "KV_HEADS": kv_heads,
        "GROUP": qkv.shape[1] // head_dim // kv_heads - 2,
        "DIM": head_dim,
        "DIM_TILE": max(16, triton.next_power_of_2(head_dim)),
        "SCALE": math.log2(math.e) / math.sqrt(head_dim),  # scores are kept in base 2
    }


def is_wide(pages: torch.Tensor) -> bool:
    """Whether a head takes so many bytes that only small tiles fit in shared memory."""
    return pages.shape[-1] * pages.element_size() > 256 or pages.dtype == torch.float32


@triton.jit
def attend_range(
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    queries: tl.tensor,
    query_positions: tl.tensor,
    head_pages: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the keys from `start` to `end` into each query's weighted values, peak and total.

    Unless MASKED, the range must be whole tiles that every query may see.
    """
    columns = tl.arange(0, DIM_TILE)[None, :]
    for tile_start in range(start, end, KEY_TILE):
        positions = tile_start + tl.arange(0, KEY_TILE)
        if MASKED:
            blocks = tl.load(table + positions // BLOCK_SIZE, positions < end, 0)
            inside = (positions < end)[:, None] & (columns < DIM)
        else:
            blocks = tl.load(table + positions // BLOCK_SIZE)
            inside = columns < DIM
        rows = blocks.to(tl.int64) * BLOCK_STRIDE + positions % BLOCK_SIZE * DIM
        homes = head_pages + rows[:, None] + columns
        keys = tl.load(homes, inside, 0.0)
        values = tl.load(homes + KV_HEADS * BLOCK_SIZE * DIM, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, 1)
        weighted = tl.dot(
            shares.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak
    return weighted, peak, total
