"""Causal attention for sequences with several tokens, over their cached prefixes too."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.online_softmax import (
    attend_range,
    attention_constants,
    needs_small_tiles,
)
from baton.engines.builtin.layers.attention import Attention


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


TILING = Tiling(queries=128, keys=64, warps=4, stages=3)
SMALL_TILING = Tiling(queries=32, keys=32, warps=4, stages=2)


def prefill_attention(
    layer: Attention,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    first_seq: int,
    output: torch.Tensor,
) -> None:
    """Fill `output` for the sequences from `first_seq` on. Their keys are in the cache already."""
    tiling = SMALL_TILING if needs_small_tiles(cache) else TILING
    query_lens = batch.query_lens[first_seq:]
    grid = (layer.num_heads, ceil_div(max(query_lens), tiling.queries), len(query_lens))
    _prefill_attention[grid](
        q,
        cache.layers[layer.layer_index],
        batch.cu_seqlens_q,
        batch.seq_lens,
        batch.block_table_starts,
        batch.block_tables,
        output,
        first_seq,
        QUERY_TILE=tiling.queries,
        KEY_TILE=tiling.keys,
        **attention_constants(layer, q, cache),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["first_seq"])
def _prefill_attention(
    q: tl.tensor,
    kv_cache: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    block_table_starts: tl.tensor,
    block_tables: tl.tensor,
    output: tl.tensor,
    first_seq: tl.tensor,
    QUERY_TILE: tl.constexpr,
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
    head, seq = tl.program_id(0), first_seq + tl.program_id(2)
    # Late tiles see the most keys, so they start first.
    tile_start = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERY_TILE
    first_token = tl.load(cu_seqlens_q + seq)
    query_len = tl.load(cu_seqlens_q + seq + 1) - first_token
    if tile_start >= query_len:
        return
    seq_len = tl.load(seq_lens + seq)
    first_position = seq_len - query_len + tile_start

    rows, columns = tl.arange(0, QUERY_TILE), tl.arange(0, HEAD_TILE)[None, :]
    tokens = (first_token + tile_start + rows).to(tl.int64)[:, None]
    mask = (tile_start + rows < query_len)[:, None] & (columns < HEAD_SIZE)
    queries = tl.load(q + tokens * Q_STRIDE + head * HEAD_SIZE + columns, mask, 0.0)

    acc = tl.zeros((QUERY_TILE, HEAD_TILE), tl.float32)
    row_max = tl.full((QUERY_TILE,), -float("inf"), tl.float32)
    row_sum = tl.zeros((QUERY_TILE,), tl.float32)
    head_cache = kv_cache + head // GROUP_SIZE * HEAD_STRIDE
    block_table = block_tables + tl.load(block_table_starts + seq)
    unmasked_end = first_position // KEY_TILE * KEY_TILE
    end = tl.minimum(first_position + QUERY_TILE, seq_len)
    for masked in tl.static_range(2):
        acc, row_max, row_sum = attend_range(
            acc, row_max, row_sum, queries, first_position + rows, head_cache, block_table,
            unmasked_end if masked else 0, end if masked else unmasked_end, masked, KEY_TILE,
            BLOCK_STRIDE, POSITION_STRIDE, VALUE_OFFSET, BLOCK_SIZE, HEAD_SIZE, HEAD_TILE, SCALE,
        )  # fmt: skip
    output_ptrs = output + (tokens * GROUP_SIZE * NUM_KV_HEADS + head) * HEAD_SIZE + columns
    tl.store(output_ptrs, acc / row_sum[:, None], mask)
