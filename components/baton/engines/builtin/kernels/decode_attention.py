"""Attention for rows of one token. A row's keys are split, so that a small batch fills the GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.kernels.paged_softmax import attend_range, is_wide, page_constants


class Tiling(NamedTuple):
    keys: int
    warps: int
    stages: int
    split_keys_per_head: int  # a split's least length grows by this with each KV head in the batch


TILING = Tiling(keys=64, warps=4, stages=3, split_keys_per_head=2)
WIDE_TILING = Tiling(keys=32, warps=4, stages=2, split_keys_per_head=2)
# Only two grids, so that warming up compiles both. Unused splits still cost a launch and a merge.
SMALL_BATCH_ROWS, SMALL_BATCH_SPLITS, LARGE_BATCH_SPLITS = 8, 32, 4


def decode_attention(
    qkv: torch.Tensor, pages: torch.Tensor, batch: Batch, rows: int, output: torch.Tensor
) -> None:
    """Fill the first `rows` of `output`. The grid depends on `rows` alone, never on lengths."""
    tiling = WIDE_TILING if is_wide(pages) else TILING
    constants = page_constants(qkv, pages)
    kv_heads, head_dim = pages.shape[2], pages.shape[4]
    heads = output.shape[1] // head_dim
    splits = SMALL_BATCH_SPLITS if rows <= SMALL_BATCH_ROWS else LARGE_BATCH_SPLITS
    least_keys = max(tiling.keys, rows * kv_heads * tiling.split_keys_per_head)
    means = qkv.new_empty((rows, heads, splits, head_dim), dtype=torch.float32)
    log_totals = qkv.new_empty((rows, heads, splits), dtype=torch.float32)
    _attend_splits[(kv_heads, rows, splits)](
        qkv,
        pages,
        batch.seq_lens,
        batch.table_starts,
        batch.tables,
        means,
        log_totals,
        least_keys,
        GROUP_TILE=max(16, triton.next_power_of_2(heads // kv_heads)),
        KEY_TILE=tiling.keys,
        **constants,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    _merge_splits[(rows * heads,)](
        means,
        log_totals,
        output,
        splits,
        head_dim,
        constants["DIM_TILE"],
        num_warps=max(1, splits // 8),
    )


@triton.jit(do_not_specialize=["least_keys"])
def _attend_splits(
    qkv: tl.tensor,
    pages: tl.tensor,
    seq_lens: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    least_keys: tl.tensor,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    context_len = tl.load(seq_lens + row)
    table = tables + tl.load(table_starts + row)
    used_splits = tl.minimum(tl.maximum(context_len // least_keys, 1), splits)
    split_len = tl.cdiv(tl.cdiv(context_len, used_splits), KEY_TILE) * KEY_TILE
    start = split * split_len

    members, columns = tl.arange(0, GROUP_TILE), tl.arange(0, DIM_TILE)[None, :]
    heads = kv_head * GROUP + members
    parts = (row * GROUP * KV_HEADS + heads) * splits + split
    if start >= context_len:
        tl.store(log_totals + parts, -float("inf"), members < GROUP)
        return
    inside = (members < GROUP)[:, None] & (columns < DIM)
    homes = qkv + (row * (GROUP + 2) * KV_HEADS + heads[:, None]) * DIM + columns
    weighted, peak, total = attend_range(
        tl.zeros((GROUP_TILE, DIM_TILE), tl.float32),
        tl.full((GROUP_TILE,), -float("inf"), tl.float32),
        tl.zeros((GROUP_TILE,), tl.float32),
        tl.load(homes, inside, 0.0),
        tl.zeros((GROUP_TILE,), tl.int32) + context_len - 1,
        pages + kv_head * BLOCK_SIZE * DIM,
        table, start, tl.minimum(start + split_len, context_len), True,
        KEY_TILE, BLOCK_STRIDE, BLOCK_SIZE, KV_HEADS, DIM, DIM_TILE, SCALE,
    )  # fmt: skip
    tl.store(means + parts[:, None] * DIM + columns, weighted / total[:, None], inside)
    tl.store(log_totals + parts, peak + tl.log2(total), members < GROUP)


@triton.jit
def _merge_splits(
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:
    """One program for each head of each row. A padding row has no used split, and gives zeros."""
    members, columns = tl.arange(0, SPLITS), tl.arange(0, DIM_TILE)
    parts = tl.program_id(0) * SPLITS + members
    logs = tl.load(log_totals + parts)
    shares = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    used = (logs != -float("inf"))[:, None] & (columns < DIM)[None, :]
    values = tl.load(means + parts[:, None] * DIM + columns[None, :], used, 0.0)
    merged = tl.sum(values * shares[:, None], 0) / tl.maximum(tl.sum(shares), 1.0)
    tl.store(output + tl.program_id(0) * DIM + columns, merged, columns < DIM)
