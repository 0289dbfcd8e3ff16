"""Attention for sequences with one token. Their keys are split, so a small batch fills the GPU."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import limits, wait_for_inputs
from baton.engines.builtin.kernels.online_softmax import (
    attention_constants,
    load_queries,
    load_tile,
    needs_small_tiles,
    no_keys,
    soft_capped,
    softmax_step,
    tile_offsets,
)
from baton.engines.builtin.kernels.splits import SplitResults, merge_splits, store_split
from baton.engines.builtin.layers.attention import Attention

# A graph with prefills may hold few decodes, and then pays for the launch of idle programs.
_PROGRAMS_PER_SM, _PROGRAMS_PER_SM_BESIDE_PREFILLS = 32, 8


def decode_attention(
    layer: Attention, q: torch.Tensor, cache: KVCache, batch: Batch, output: torch.Tensor
) -> None:
    """Fill the decodes' rows of `output`, and zero those of padding that would be decodes."""
    num_decodes, num_splits = batch.shape.num_decodes, batch.shape.num_splits
    num_kv_heads, group_size = layer.num_kv_heads, layer.num_heads // layer.num_kv_heads
    results = SplitResults.empty(num_splits, layer, q)
    per_sm = _PROGRAMS_PER_SM_BESIDE_PREFILLS if batch.shape.has_prefills else _PROGRAMS_PER_SM
    max_programs = max(1, limits(q.device).num_sms * per_sm // num_kv_heads)
    _attend_splits[(num_kv_heads, min(num_splits, max_programs))](
        q,
        cache.layers[layer.layer_index],
        batch.cu_splits,
        batch.splits,
        batch.block_tables,
        batch.positions,
        *results,
        num_decodes,
        GROUP_TILE=max(8, next_power_of_2(group_size)),
        HAS_PTX=q.is_cuda,
        **attention_constants(layer, q, cache),
        num_stages=2 if needs_small_tiles(layer, q) else 3,
    )
    merge_splits(layer, results, batch.cu_splits, cache, batch, output)


@triton.jit(do_not_specialize=["num_decodes"])
def _attend_splits(
    q: tl.tensor,
    kv_cache: tl.tensor,
    cu_splits: tl.tensor,
    splits: tl.tensor,
    block_tables: tl.tensor,
    positions: tl.tensor,
    accs: tl.tensor,
    maxima_and_sums: tl.tensor,
    num_decodes: tl.tensor,
    GROUP_TILE: tl.constexpr,
    HAS_PTX: tl.constexpr,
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
    """A program takes some splits of one KV head, with the query heads that share it."""
    wait_for_inputs(EARLY_LAUNCH)
    kv_head = tl.program_id(0)
    rows, columns = tl.arange(0, GROUP_TILE), tl.arange(0, HEAD_TILE)[None, :]
    heads, steps = kv_head * GROUP_SIZE + rows, tl.arange(0, KEY_TILE)
    mask = (rows < GROUP_SIZE)[:, None] & (columns < HEAD_SIZE)
    # Tiles reach the tensor cores quickly only as 16-bit numbers. So FP8 is read in pairs, and the
    # even and the odd columns take a product each.
    PAIRED: tl.constexpr = kv_cache.dtype.element_ty == tl.float8e4nv
    PACKING: tl.constexpr = 2 if PAIRED else 1
    WIDTH: tl.constexpr = HEAD_SIZE // PACKING
    TILE: tl.constexpr = HEAD_TILE // PACKING
    head_cache = kv_cache + kv_head * HEAD_STRIDE
    if PAIRED:
        head_cache = head_cache.to(tl.pointer_type(tl.uint16))
    for index in range(tl.program_id(1), tl.load(cu_splits + num_decodes), tl.num_programs(1)):
        split = splits + index * 5
        token, block_table = tl.load(split), block_tables + tl.load(split + 1)
        start, end, number = tl.load(split + 2), tl.load(split + 3), tl.load(split + 4)
        if WINDOW is not None:
            first_key = tl.maximum(tl.load(positions + token) + 1 - WINDOW, 0)
            start = tl.maximum(start, first_key // KEY_TILE * KEY_TILE)
        query_ptrs = q + token * Q_STRIDE + heads[:, None] * HEAD_SIZE + columns
        queries = load_queries(query_ptrs, mask, kv_cache)
        if PAIRED:
            queries, odd_queries = tl.split(queries.reshape(GROUP_TILE, TILE, 2))
        acc, row_max, row_sum = no_keys(GROUP_TILE, TILE)
        odd_acc = acc
        blocks = tl.load(block_table + (start + steps) // BLOCK_SIZE, start + steps < end, 0)
        for tile_start in range(start, end, KEY_TILE):
            # With the next tile's blocks known a turn ahead, Triton loads two tiles at a time.
            tile_blocks, ahead = blocks, tile_start + KEY_TILE + steps
            blocks = tl.load(block_table + ahead // BLOCK_SIZE, ahead < end, 0)
            visible = tile_start + steps < end
            key_rows = head_cache + tile_offsets(
                tile_blocks, tile_start,
                BLOCK_STRIDE // PACKING, POSITION_STRIDE // PACKING, BLOCK_SIZE,
            )  # fmt: skip
            keys = load_tile(key_rows, visible, WIDTH, TILE)
            values = load_tile(key_rows + VALUE_OFFSET // PACKING, visible, WIDTH, TILE)
            if PAIRED:
                keys, odd_keys = _unpaired(keys, queries.dtype, HAS_PTX)
                values, odd_values = _unpaired(values, queries.dtype, HAS_PTX)
            products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if PAIRED:
                products = tl.dot(odd_queries, tl.trans(odd_keys), products, input_precision="ieee")
            if WINDOW is not None:
                visible &= tile_start + steps >= first_key
            products = tl.where(visible[None, :], soft_capped(products, CAP_SCALE), -float("inf"))
            weights, rescale, row_max, row_sum = softmax_step(
                products, row_max, row_sum, SCALE, True
            )
            weights, rescale = weights.to(values.dtype), rescale[:, None]
            acc = tl.dot(weights, values, acc * rescale, input_precision="ieee")
            if PAIRED:
                odd_acc = tl.dot(weights, odd_values, odd_acc * rescale, input_precision="ieee")
        parts = number.to(tl.int64) * NUM_KV_HEADS * GROUP_SIZE + heads
        total = tl.interleave(acc, odd_acc) if PAIRED else acc
        store_split(
            accs, maxima_and_sums, parts, rows < GROUP_SIZE, total, row_max, row_sum, HEAD_SIZE
        )


@triton.jit
def _unpaired(
    pairs: tl.tensor, DTYPE: tl.constexpr, HAS_PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The PTX widens four numbers in three instructions. Triton's interpreter cannot run it."""
    if HAS_PTX:
        even, odd = tl.inline_asm_elementwise(
            """{
            .reg .b32 sorted;
            .reg .b16 even, odd;
            prmt.b32 sorted, $2, 0, 0x3120;
            mov.b32 {even, odd}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, even;
            cvt.rn.f16x2.e4m3x2 $1, odd;
            }""",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        even = pairs.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
        odd = (pairs >> 8).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return even.to(DTYPE), odd.to(DTYPE)
