"""Causal attention for sequences with several tokens, over their cached prefixes too."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div
from baton.engines.builtin.executor.attention_plan import (
    MAX_PREFILL_SPLITS,
    QUERY_TILE_TOKENS,
    SEGMENT_STEP,
)
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import wait_for_inputs
from baton.engines.builtin.kernels.online_softmax import (
    attention_constants,
    even_columns_first,
    load_queries,
    load_tile,
    merge,
    needs_small_tiles,
    no_keys,
    normalized,
    soft_capped,
    softmax_step,
    tile_offsets,
    with_sinks,
)
from baton.engines.builtin.kernels.splits import SplitResults, merge_splits, store_split
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8


class Tiling(NamedTuple):
    rows: int  # a row is one query head of one token
    warps: int
    max_registers: int | None


# Two programs then fit on a multiprocessor, and one multiplies while the other takes exponentials.
# The total of the earlier segments is spilled, but only outside the inner loop.
TILING = Tiling(rows=128, warps=8, max_registers=128)
FP8_TILING = Tiling(rows=128, warps=4, max_registers=None)  # widening a tile takes registers
SPLIT_TILING = Tiling(rows=64, warps=4, max_registers=None)  # most chunks have few rows
SMALL_TILING = Tiling(rows=32, warps=4, max_registers=None)


def prefill_attention(
    layer: Attention,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    output: torch.Tensor,
    exact: bool,
    is_widened: bool = False,
) -> None:
    """Fill the prefills' rows of `output`. Their keys are in the cache already."""
    tiling = FP8_TILING if cache.spec.dtype == FP8 else TILING
    tiles, results = batch.query_tiles, None
    if batch.shape.num_tile_splits:
        # Every such step takes the same memory, so that the warm-up sees it.
        tiles, results = batch.tile_splits, SplitResults.empty(MAX_PREFILL_SPLITS, layer, q)
        tiling = SPLIT_TILING
    if needs_small_tiles(layer, q):
        tiling = SMALL_TILING
    rows_per_query_tile = QUERY_TILE_TOKENS * layer.num_heads // layer.num_kv_heads
    programs_per_head = ceil_div(rows_per_query_tile, tiling.rows)
    num_tiles = batch.shape.num_tile_splits or batch.shape.num_query_tiles
    _prefill_attention[(programs_per_head * layer.num_kv_heads, num_tiles)](
        q,
        cache.layers[layer.layer_index],
        tiles,
        batch.block_tables,
        layer.sinks,
        layer.kv_scales,
        output,
        *(results or (None, None)),
        EXACT=exact,
        FROM_FP8=is_widened or cache.spec.dtype == FP8,
        SEGMENT_STEP=SEGMENT_STEP,
        ROW_TILE=tiling.rows,
        **attention_constants(layer, q, cache),
        num_warps=tiling.warps,
        num_stages=2,
        maxnreg=tiling.max_registers,
    )
    if results is not None:
        merge_splits(layer, results, batch.cu_prefill_splits, cache, batch, output)


@triton.jit
def _prefill_attention(
    q: tl.tensor,
    kv_cache: tl.tensor,
    query_tiles: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    output: tl.tensor,
    accs: tl.tensor,
    maxima_and_sums: tl.tensor,
    EXACT: tl.constexpr,
    FROM_FP8: tl.constexpr,
    SEGMENT_STEP: tl.constexpr,
    ROW_TILE: tl.constexpr,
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
    KEY_TILE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """A program takes a few tokens of a query tile, with all the heads that share one KV head.

    Given `accs`, it takes one segment of their keys, and leaves the output to `merge_splits`.
    """
    wait_for_inputs(EARLY_LAUNCH)
    programs_per_head = tl.num_programs(0) // NUM_KV_HEADS
    kv_head = tl.program_id(0) // programs_per_head
    first_row = tl.program_id(0) % programs_per_head * ROW_TILE
    tile = query_tiles + tl.program_id(1) * (4 if accs is None else 8)
    first_token, num_tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first_row >= num_tokens * GROUP_SIZE:
        return
    block_table = block_tables + tl.load(tile + 3)
    head_cache = kv_cache + kv_head * HEAD_STRIDE

    rows, columns = first_row + tl.arange(0, ROW_TILE), tl.arange(0, HEAD_TILE)[None, :]
    tokens = (first_token + rows // GROUP_SIZE).to(tl.int64)[:, None]
    head_offsets = (kv_head * GROUP_SIZE + rows % GROUP_SIZE)[:, None] * HEAD_SIZE + columns
    mask = (rows < num_tokens * GROUP_SIZE)[:, None] & (columns < HEAD_SIZE)
    queries = load_queries(q + tokens * Q_STRIDE + head_offsets, mask, kv_cache)
    if FROM_FP8:
        queries = even_columns_first(queries)
    positions = first_position + rows // GROUP_SIZE
    unmasked_end = (first_position + first_row // GROUP_SIZE) // KEY_TILE * KEY_TILE
    end = first_position + tl.minimum(tl.cdiv(first_row + ROW_TILE, GROUP_SIZE), num_tokens)
    first_key = 0
    if WINDOW is not None:
        first_key = tl.maximum(first_position + first_row // GROUP_SIZE + 1 - WINDOW, 0)
        first_key, unmasked_end = first_key // KEY_TILE * KEY_TILE, 0

    if accs is not None:
        first_key = tl.maximum(first_key, tl.load(tile + 4))
        end = tl.minimum(end, tl.load(tile + 5))

    if EXACT and accs is None:
        acc, row_max, row_sum = no_keys(ROW_TILE, HEAD_TILE)
        start, segment_len = 0, SEGMENT_STEP
        if WINDOW is not None:
            while start + segment_len <= first_key:
                start += segment_len
                segment_len += SEGMENT_STEP
        while start < end:
            next_acc, next_max, next_sum = _attend_range(
                queries, positions, head_cache, block_table,
                start if WINDOW is None else tl.maximum(start, first_key),
                unmasked_end, tl.minimum(start + segment_len, end), EXACT,
                BLOCK_STRIDE, POSITION_STRIDE, VALUE_OFFSET, BLOCK_SIZE, HEAD_SIZE, KEY_TILE,
                SCALE, CAP_SCALE, WINDOW,
            )  # fmt: skip
            acc, row_max, row_sum = merge(acc, row_max, row_sum, next_acc, next_max, next_sum)
            start += segment_len
            segment_len += SEGMENT_STEP
    else:
        acc, row_max, row_sum = _attend_range(
            queries, positions, head_cache, block_table, first_key, unmasked_end, end, EXACT,
            BLOCK_STRIDE, POSITION_STRIDE, VALUE_OFFSET, BLOCK_SIZE, HEAD_SIZE, KEY_TILE,
            SCALE, CAP_SCALE, WINDOW,
        )  # fmt: skip
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    if accs is not None:
        numbers = tl.load(tile + 6) + rows // GROUP_SIZE * tl.load(tile + 7)
        parts, exists = numbers * NUM_KV_HEADS * GROUP_SIZE + heads, rows < num_tokens * GROUP_SIZE
        store_split(accs, maxima_and_sums, parts, exists, acc, row_max, row_sum, HEAD_SIZE)
    else:
        if sinks is not None:
            acc, row_max, row_sum = with_sinks(acc, row_max, row_sum, tl.load(sinks + heads))
        if kv_scales is not None:
            acc *= tl.load(kv_scales + NUM_KV_HEADS + kv_head)
        output_ptrs = output + tokens * NUM_KV_HEADS * GROUP_SIZE * HEAD_SIZE + head_offsets
        tl.store(output_ptrs, normalized(acc, row_sum), mask)


@triton.jit
def _attend_range(
    queries: tl.tensor,
    query_positions: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    start: tl.tensor,
    unmasked_end: tl.tensor,
    end: tl.tensor,
    EXACT: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax over the keys from `start` to `end`. All queries see those to `unmasked_end`."""
    HEAD_TILE: tl.constexpr = queries.shape[1]
    acc, row_max, row_sum = no_keys(queries.shape[0], HEAD_TILE)
    masked_start = tl.minimum(tl.maximum(start, unmasked_end), end)
    for masked in tl.static_range(2):
        for tile_start in range(
            masked_start if masked else start, end if masked else masked_start, KEY_TILE
        ):
            positions = tile_start + tl.arange(0, KEY_TILE)
            if masked:
                exists = positions < end
                blocks = tl.load(block_table + positions // BLOCK_SIZE, exists, 0)
            else:
                exists = None
                blocks = tl.load(block_table + positions // BLOCK_SIZE)
            rows = head_cache + tile_offsets(
                blocks, tile_start, BLOCK_STRIDE, POSITION_STRIDE, BLOCK_SIZE
            )
            keys = load_tile(rows, exists, HEAD_SIZE, HEAD_TILE).to(queries.dtype)
            values = load_tile(rows + VALUE_OFFSET, exists, HEAD_SIZE, HEAD_TILE).to(queries.dtype)
            if head_cache.dtype.element_ty == tl.float8e4nv:
                keys = even_columns_first(keys)
            products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            products = soft_capped(products, CAP_SCALE)
            if masked:
                visible = positions[None, :] <= query_positions[:, None]
                if WINDOW is not None:
                    visible &= positions[None, :] > query_positions[:, None] - WINDOW
                products = tl.where(visible, products, -float("inf"))
            weights, rescale, row_max, row_sum = softmax_step(
                products, row_max, row_sum, SCALE, EXACT
            )
            acc *= rescale[:, None]
            acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
    return acc, row_max, row_sum
