"""Attention for sequences with one token. Their keys are split, so a small batch fills the GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.online_softmax import (
    attend_range,
    attention_constants,
    needs_small_tiles,
)
from baton.engines.builtin.layers.attention import Attention


class Tiling(NamedTuple):
    keys: int
    warps: int
    stages: int
    split_keys_per_head: int  # a split's least length grows by this with each KV head in the batch


TILING = Tiling(keys=64, warps=4, stages=3, split_keys_per_head=2)
SMALL_TILING = Tiling(keys=32, warps=4, stages=2, split_keys_per_head=2)
# There are only two split counts, so that the warm-up compiles both. An unused split still costs
# its launch and its share of the merge.
SMALL_BATCH_SIZE, SMALL_BATCH_SPLITS, LARGE_BATCH_SPLITS = 8, 32, 4


def decode_attention(
    layer: Attention,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    num_seqs: int,
    output: torch.Tensor,
) -> None:
    """Fill the first `num_seqs` rows of `output`. The grid does not depend on their lengths."""
    tiling = SMALL_TILING if needs_small_tiles(cache) else TILING
    constants = attention_constants(layer, q, cache)
    num_heads, num_kv_heads = layer.num_heads, layer.num_kv_heads
    num_splits = SMALL_BATCH_SPLITS if num_seqs <= SMALL_BATCH_SIZE else LARGE_BATCH_SPLITS
    min_split_len = max(tiling.keys, num_seqs * num_kv_heads * tiling.split_keys_per_head)
    partials = q.new_empty((num_seqs, num_heads, num_splits, layer.head_size), dtype=torch.float32)
    log_sums = q.new_empty((num_seqs, num_heads, num_splits), dtype=torch.float32)
    _attend_splits[(num_kv_heads, num_seqs, num_splits)](
        q,
        cache.layers[layer.layer_index],
        batch.seq_lens,
        batch.block_table_starts,
        batch.block_tables,
        partials,
        log_sums,
        min_split_len,
        GROUP_TILE=max(16, next_power_of_2(num_heads // num_kv_heads)),
        KEY_TILE=tiling.keys,
        **constants,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    _merge_splits[(num_seqs * num_heads,)](
        partials,
        log_sums,
        output,
        num_splits,
        layer.head_size,
        constants["HEAD_TILE"],
        num_warps=max(1, num_splits // 8),
    )


@triton.jit(do_not_specialize=["min_split_len"])
def _attend_splits(
    q: tl.tensor,
    kv_cache: tl.tensor,
    seq_lens: tl.tensor,
    block_table_starts: tl.tensor,
    block_tables: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    min_split_len: tl.tensor,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """One program for each split of a sequence's KV head, with the query heads that share it."""
    kv_head, seq, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(2)
    seq_len = tl.load(seq_lens + seq)
    block_table = block_tables + tl.load(block_table_starts + seq)
    used_splits = tl.minimum(tl.maximum(seq_len // min_split_len, 1), num_splits)
    split_len = tl.cdiv(tl.cdiv(seq_len, used_splits), KEY_TILE) * KEY_TILE
    start = split * split_len

    rows, columns = tl.arange(0, GROUP_TILE), tl.arange(0, HEAD_TILE)[None, :]
    heads = kv_head * GROUP_SIZE + rows
    parts = (seq * GROUP_SIZE * NUM_KV_HEADS + heads) * num_splits + split
    if start >= seq_len:
        tl.store(log_sums + parts, -float("inf"), rows < GROUP_SIZE)
        return
    mask = (rows < GROUP_SIZE)[:, None] & (columns < HEAD_SIZE)
    q_ptrs = q + seq * Q_STRIDE + heads[:, None] * HEAD_SIZE + columns
    acc, row_max, row_sum = attend_range(
        tl.zeros((GROUP_TILE, HEAD_TILE), tl.float32),
        tl.full((GROUP_TILE,), -float("inf"), tl.float32),
        tl.zeros((GROUP_TILE,), tl.float32),
        tl.load(q_ptrs, mask, 0.0),
        tl.zeros((GROUP_TILE,), tl.int32) + seq_len - 1,
        kv_cache + kv_head * HEAD_STRIDE,
        block_table, start, tl.minimum(start + split_len, seq_len), True, KEY_TILE,
        BLOCK_STRIDE, POSITION_STRIDE, VALUE_OFFSET, BLOCK_SIZE, HEAD_SIZE, HEAD_TILE, SCALE,
    )  # fmt: skip
    tl.store(partials + parts[:, None] * HEAD_SIZE + columns, acc / row_sum[:, None], mask)
    tl.store(log_sums + parts, row_max + tl.log2(row_sum), rows < GROUP_SIZE)


@triton.jit
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> None:
    """One program for each head of each sequence. Padding uses no split, and gives zeros."""
    columns = tl.arange(0, HEAD_TILE)
    parts = tl.program_id(0) * NUM_SPLITS + tl.arange(0, NUM_SPLITS)
    logs = tl.load(log_sums + parts)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    mask = (logs != -float("inf"))[:, None] & (columns < HEAD_SIZE)[None, :]
    values = tl.load(partials + parts[:, None] * HEAD_SIZE + columns[None, :], mask, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(output + tl.program_id(0) * HEAD_SIZE + columns, merged, columns < HEAD_SIZE)
