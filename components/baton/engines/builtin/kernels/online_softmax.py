"""The arithmetic that both attention kernels share, which is why they give the same bits.

A softmax over some keys is kept as a triple: the weighted sum of their values, the largest score,
and the sum of the weights. Scores are in base 2.
"""

import math

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.kernels.launch import launch_options
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8

# The largest score of no keys. Being finite, it lets keys that are all masked change no bit.
NO_MAX = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


def attention_constants(
    layer: Attention, q: torch.Tensor, cache: KVCache
) -> dict[str, float | None]:
    """The compile-time arguments that both kernels take."""
    cap = layer.soft_cap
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
        "HEAD_TILE": head_tile(cache.spec),
        "KEY_TILE": 32 if needs_small_tiles(layer, q) else 64,
        "SCALE": (cap or layer.scale) * _LOG2_E.value,
        "CAP_SCALE": None if cap is None else layer.scale / cap,
        "WINDOW": layer.window,
        **launch_options(q.device),
    }


def head_tile(spec: KVCacheSpec) -> int:
    """A product takes at least 16 columns, and with FP8 a decode's takes every other one."""
    return max(32 if spec.dtype == FP8 else 16, next_power_of_2(spec.head_size))


def needs_small_tiles(layer: Attention, q: torch.Tensor) -> bool:
    """Whether a head takes so many bytes that the usual tiles do not fit in shared memory."""
    return layer.head_size * q.itemsize > 256 or q.dtype == torch.float32


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """What an FP8 cache is widened to in a model of that type, as `load_queries` explains."""
    return torch.float16 if dtype == torch.bfloat16 else dtype


@triton.jit
def load_queries(pointers: tl.tensor, mask: tl.tensor, kv_cache: tl.tensor) -> tl.tensor:
    """In the type that keys and values are multiplied in.

    FP8 is widened, since the tensor cores add its products with too few bits for a long context.
    It becomes float16 in one instruction and bfloat16 in three, so its queries follow it.
    """
    queries = tl.load(pointers, mask, 0.0)
    if queries.dtype == tl.bfloat16 and kv_cache.dtype.element_ty != tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def tile_offsets(
    blocks: tl.tensor,
    start: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where each position of the tile at `start` lies in a head's cache, given its block."""
    KEY_TILE: tl.constexpr = blocks.shape[0]
    steps = tl.arange(0, KEY_TILE)
    # In the usual case the places are the same in every tile, and leave the loop.
    places = (steps if KEY_TILE % BLOCK_SIZE == 0 else start + steps) % BLOCK_SIZE
    return blocks.to(tl.int64) * BLOCK_STRIDE + places * POSITION_STRIDE


@triton.jit
def load_tile(
    rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The keys or values at those pointers. Unless `exists` is None, the others are zeros."""
    columns = tl.arange(0, TILE)[None, :]
    mask = columns < WIDTH
    if exists is not None:
        mask = mask & exists[:, None]
    return tl.load(rows[:, None] + columns, mask, 0.0)


@triton.jit
def even_columns_first(tile: tl.tensor) -> tl.tensor:
    """The order in which a decode adds the columns of FP8 keys, so a prefill must too."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, COLUMNS // 2, 2).permute(0, 2, 1).reshape(ROWS, COLUMNS)


@triton.jit
def soft_capped(products: tl.tensor, CAP_SCALE: tl.constexpr) -> tl.tensor:
    """With a soft cap, the tanh of the scaled products. SCALE then holds the cap."""
    if CAP_SCALE is not None:
        products = 1.0 - 2.0 / (tl.exp2(products * (2 * _LOG2_E * CAP_SCALE)) + 1.0)
    return products


@triton.jit
def softmax_step(
    products: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    SCALE: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in a tile of `[query, key]` products, in which a masked one is -inf.

    Returns its weights, the factor for the earlier weighted sum, and the new maximum and sum.
    """
    new_max = tl.maximum(row_max, tl.max(products, 1) * SCALE)
    weights = tl.exp2(tl.fma(products, SCALE, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    tile_sum = _sum_in_any_order(weights) if EXACT else tl.sum(weights, 1)
    return weights, rescale, new_max, tl.fma(row_sum, rescale, tile_sum)


@triton.jit
def _sum_in_any_order(weights: tl.tensor) -> tl.tensor:
    """Sum rows of numbers from 0 to 1 as integers, since `tl.sum` orders floats by the tile.

    The bits of 1 + x are those of 1 plus x * 2**23.
    """
    ONES: tl.constexpr = weights.shape[1] * 0x3F800000 % 2**32
    total = tl.sum((weights + 1.0).to(tl.uint32, bitcast=True), 1) - ONES
    return total.to(tl.float32) * 2.0**-23


@triton.jit
def merge(
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    next_acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax over some keys and those that follow them."""
    new_max = tl.maximum(row_max, next_max)
    rescale, next_rescale = tl.exp2(row_max - new_max), tl.exp2(next_max - new_max)
    acc = tl.fma(acc, rescale[:, None], next_acc * next_rescale[:, None])
    return acc, new_max, tl.fma(row_sum, rescale, next_sum * next_rescale)


@triton.jit
def with_sinks(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's sink is one more key, with that score and a value of zero."""
    scores, ones = sinks.to(tl.float32) * _LOG2_E, tl.zeros_like(row_sum) + 1.0
    acc, row_max, row_sum = merge(acc, row_max, row_sum, tl.zeros_like(acc), scores, ones)
    return acc, row_max, row_sum


@triton.jit
def no_keys(ROWS: tl.constexpr, HEAD_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    acc = tl.zeros((ROWS, HEAD_TILE), tl.float32)
    return acc, tl.full((ROWS,), NO_MAX, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def normalized(acc: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Padding has no keys, and gives zeros."""
    return acc * tl.div_rn(1.0, tl.where(row_sum == 0, 1.0, row_sum))[:, None]
