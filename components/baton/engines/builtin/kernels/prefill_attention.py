"""Causal attention for spans of several tokens, over whatever prefix is cached before them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.kernels.paged_softmax import attend_range, is_wide, page_constants


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


TILING = Tiling(queries=128, keys=64, warps=4, stages=3)
WIDE_TILING = Tiling(queries=32, keys=32, warps=4, stages=2)


def prefill_attention(
    qkv: torch.Tensor, pages: torch.Tensor, batch: Batch, first_span: int, output: torch.Tensor
) -> None:
    """Fill `output` for the spans from `first_span` on. Their keys are in `pages` already."""
    tiling = WIDE_TILING if is_wide(pages) else TILING
    lengths = batch.query_lens[first_span:]
    heads = output.shape[1] // pages.shape[-1]
    _prefill_attention[(heads, triton.cdiv(max(lengths), tiling.queries), len(lengths))](
        qkv,
        pages,
        batch.cu_seqlens_q,
        batch.seq_lens,
        batch.table_starts,
        batch.tables,
        output,
        first_span,
        QUERY_TILE=tiling.queries,
        KEY_TILE=tiling.keys,
        **page_constants(qkv, pages),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["first_span"])
def _prefill_attention(
    qkv: tl.tensor,
    pages: tl.tensor,
    cu_seqlens_q: tl.tensor,
    seq_lens: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    output: tl.tensor,
    first_span: tl.tensor,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    head, span = tl.program_id(0), first_span + tl.program_id(2)
    # Late tiles see the most keys, so they start first.
    tile_start = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERY_TILE
    first_row = tl.load(cu_seqlens_q + span)
    length = tl.load(cu_seqlens_q + span + 1) - first_row
    if tile_start >= length:
        return
    context_len = tl.load(seq_lens + span)
    first_position = context_len - length + tile_start

    members, columns = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    rows = (first_row + tile_start + members).to(tl.int64)[:, None]
    inside = (tile_start + members < length)[:, None] & (columns < DIM)
    queries = tl.load(qkv + (rows * (GROUP + 2) * KV_HEADS + head) * DIM + columns, inside, 0.0)

    weighted = tl.zeros((QUERY_TILE, DIM_TILE), tl.float32)
    peak = tl.full((QUERY_TILE,), -float("inf"), tl.float32)
    total = tl.zeros((QUERY_TILE,), tl.float32)
    head_pages = pages + head // GROUP * BLOCK_SIZE * DIM
    table = tables + tl.load(table_starts + span)
    seen_by_all = first_position // KEY_TILE * KEY_TILE
    end = tl.minimum(first_position + QUERY_TILE, context_len)
    for masked in tl.static_range(2):
        weighted, peak, total = attend_range(
            weighted, peak, total, queries, first_position + members, head_pages, table,
            seen_by_all if masked else 0, end if masked else seen_by_all, masked,
            KEY_TILE, BLOCK_STRIDE, BLOCK_SIZE, KV_HEADS, DIM, DIM_TILE, SCALE,
        )  # fmt: skip
    homes = output + (rows * GROUP * KV_HEADS + head) * DIM + columns
    tl.store(homes, weighted / total[:, None], inside)
