"""The inner loop that both attention kernels share: an online softmax over paged keys."""

import math

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.attention import Attention


def attention_constants(layer: Attention, q: torch.Tensor, cache: KVCache) -> dict[str, float]:
    """The compile-time arguments that both kernels take."""
    return {
        "Q_STRIDE": q.stride(0),
        "BLOCK_STRIDE": cache.strides.block,
        "HEAD_STRIDE": cache.strides.head,
        "POSITION_STRIDE": cache.strides.position,
        "VALUE_OFFSET": cache.strides.value,
        "BLOCK_SIZE": cache.spec.block_size,
        "NUM_KV_HEADS": layer.num_kv_heads,
        "GROUP_SIZE": layer.num_heads // layer.num_kv_heads,
        "HEAD_SIZE": layer.head_size,
        "HEAD_TILE": max(16, next_power_of_2(layer.head_size)),
        "SCALE": layer.scale * math.log2(math.e),  # scores are kept in base 2
    }


def needs_small_tiles(cache: KVCache) -> bool:
    """Whether a head takes so many bytes that the usual tiles do not fit in shared memory."""
    spec = cache.spec
    return spec.head_size * spec.dtype.itemsize > 256 or spec.dtype == torch.float32


@triton.jit
def attend_range(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    queries: tl.tensor,
    query_positions: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the keys from `start` to `end` into each query's `acc`, `row_max` and `row_sum`.

    Unless MASKED, the range must be whole tiles that every query may see.
    """
    columns = tl.arange(0, HEAD_TILE)[None, :]
    for tile_start in range(start, end, KEY_TILE):
        positions = tile_start + tl.arange(0, KEY_TILE)
        if MASKED:
            blocks = tl.load(block_table + positions // BLOCK_SIZE, positions < end, 0)
            mask = (positions < end)[:, None] & (columns < HEAD_SIZE)
        else:
            blocks = tl.load(block_table + positions // BLOCK_SIZE)
            mask = columns < HEAD_SIZE
        rows = blocks.to(tl.int64) * BLOCK_STRIDE + positions % BLOCK_SIZE * POSITION_STRIDE
        key_ptrs = head_cache + rows[:, None] + columns
        keys = tl.load(key_ptrs, mask, 0.0)
        values = tl.load(key_ptrs + VALUE_OFFSET, mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if MASKED:
            scores = tl.where(positions[None, :] <= query_positions[:, None], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_max, row_sum
