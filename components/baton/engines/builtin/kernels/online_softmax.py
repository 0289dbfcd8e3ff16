"""The arithmetic that both attention kernels share, which is why they give the same bits.

A softmax over some keys is kept as a triple: the weighted sum of their values, the largest score,
and the sum of the weights. Scores are in base 2.
"""

import math

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import launch_options
from baton.engines.builtin.layers.attention import Attention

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
        "HEAD_TILE": max(16, next_power_of_2(layer.head_size)),
        "KEY_TILE": 32 if needs_small_tiles(layer, q) else 64,
        "SCALE": (cap or layer.scale) * _LOG2_E.value,
        "CAP_SCALE": None if cap is None else layer.scale / cap,
        "WINDOW": layer.window,
        **launch_options(q.device),
    }


def needs_small_tiles(layer: Attention, q: torch.Tensor) -> bool:
    """Whether a head takes so many bytes that the usual tiles do not fit in shared memory."""
    return layer.head_size * q.itemsize > 256 or q.dtype == torch.float32


@triton.jit
def load_queries(pointers: tl.tensor, mask: tl.tensor, kv_cache: tl.tensor) -> tl.tensor:
    """FP8 becomes float16 in one instruction and bfloat16 in three, so its queries follow it."""
    queries = tl.load(pointers, mask, 0.0)
    if kv_cache.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def load_keys_and_values(
    head_cache: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile at `start`, given each position's block. If MASKED, it has zeros from `end` on.

    FP8 is widened, since the tensor cores add its products with too few bits for a long context.
    """
    KEY_TILE: tl.constexpr = blocks.shape[0]
    steps, columns = tl.arange(0, KEY_TILE), tl.arange(0, HEAD_TILE)[None, :]
    # In the usual case the offsets are the same in every tile, and leave the loop.
    offsets = (steps if KEY_TILE % BLOCK_SIZE == 0 else start + steps) % BLOCK_SIZE
    rows = blocks.to(tl.int64) * BLOCK_STRIDE + offsets * POSITION_STRIDE
    key_ptrs = head_cache + rows[:, None] + columns
    mask = columns < HEAD_SIZE
    if MASKED:
        mask = mask & (start + steps < end)[:, None]
    keys, values = tl.load(key_ptrs, mask, 0.0), tl.load(key_ptrs + VALUE_OFFSET, mask, 0.0)
    return keys.to(DTYPE), values.to(DTYPE)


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
