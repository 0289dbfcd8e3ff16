"""One pass that normalizes and rotates queries and keys, and caches keys and values."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import ceil_div, next_power_of_2
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8, hadamard_size

_TOKEN_TILE = 8
_MAX_STAGES = tl.constexpr(10)  # of butterflies, for heads of up to 2,048


def rotate_and_write_kv(
    layer: Attention,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: KVCache,
    batch: Batch,
) -> None:
    """`q` is changed in place. A number that is too large for an FP8 cache becomes its largest."""
    group_size = layer.num_heads // layer.num_kv_heads
    norm_weights, eps = layer.qk_norm or (None, 0.0)
    _rotate_and_write_kv[(ceil_div(len(q), _TOKEN_TILE), layer.num_kv_heads)](
        q,
        k,
        v,
        norm_weights,
        layer.kv_scales,
        None if layer.rotary is None else layer.rotary.cos_sin,
        batch.positions,
        batch.slot_mapping,
        cache.layers[layer.layer_index],
        len(q),
        eps,
        TOKEN_TILE=_TOKEN_TILE,
        Q_STRIDE=q.stride(0),
        K_STRIDE=k.stride(0),
        V_STRIDE=v.stride(0),
        BLOCK_STRIDE=cache.strides.block,
        HEAD_STRIDE=cache.strides.head,
        POSITION_STRIDE=cache.strides.position,
        VALUE_OFFSET=cache.strides.value,
        BLOCK_SIZE=cache.spec.block_size,
        GROUP_SIZE=group_size,
        GROUP_TILE=next_power_of_2(group_size),
        HALF=layer.head_size // 2,
        HALF_TILE=next_power_of_2(layer.head_size // 2),
        HADAMARD_SIZE=hadamard_size(layer.head_size) if cache.spec.dtype == FP8 else None,
        num_warps=8,
        **launch_options(q.device),
    )


@triton.jit
def _load_rotated(
    ptrs: tl.tensor,
    mask: tl.tensor,
    norm_weights: tl.tensor,
    NORM_ROW: tl.constexpr,
    eps: float,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of some heads, given pointers to the first halves."""
    columns = tl.arange(0, HALF_TILE)[None, :]
    first = tl.load(ptrs, mask, 0.0).to(tl.float32)
    second = tl.load(ptrs + HALF, mask, 0.0).to(tl.float32)
    if norm_weights is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        scale = tl.rsqrt(squares / (2 * HALF) + eps)
        weight_ptrs = norm_weights + NORM_ROW * 2 * HALF + columns
        first *= scale * tl.load(weight_ptrs, columns < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(weight_ptrs + HALF, columns < HALF, 0.0).to(tl.float32)
    if cos_sin is not None:
        cos_ptrs = cos_sin + positions * 2 * HALF + columns
        cos = tl.load(cos_ptrs, columns < HALF, 0.0)
        sin = tl.load(cos_ptrs + HALF, columns < HALF, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _hadamard(
    first: tl.tensor, second: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, second = (first + second) * SIZE**-0.5, (first - second) * SIZE**-0.5
    for stage in tl.static_range(_MAX_STAGES):
        if 2 << stage < SIZE:
            first, second = _butterflies(first, 1 << stage), _butterflies(second, 1 << stage)
    return first, second


@triton.jit
def _butterflies(tile: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Each pair of columns that far apart becomes its sum and its difference."""
    pairs = tile.reshape(tile.shape[0], tile.shape[1] // (2 * DISTANCE), 2, DISTANCE)
    sums = tl.sum(pairs, 2, keep_dims=True)
    factors = (tl.arange(0, 2) * -2.0)[None, None, :, None]
    return tl.fma(pairs, factors, sums).reshape(tile.shape)


@triton.jit
def _move_overflow_to_keys(keys: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A masked value has a weight of 0, but 0 times infinity is NaN and would spoil earlier tokens.

    A masked key is never used, so only the tokens that see this one fail.
    """
    values = values.to(tl.float32)
    is_finite = tl.abs(values) < float("inf")
    return tl.where(is_finite, keys, float("nan")), tl.where(is_finite, values, 0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate_and_write_kv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    norm_weights: tl.tensor,
    kv_scales: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    kv_cache: tl.tensor,
    num_tokens: tl.tensor,
    eps: float,
    TOKEN_TILE: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    POSITION_STRIDE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
    HADAMARD_SIZE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """A program takes a few tokens of one KV head, with the query heads that share it."""
    wait_for_inputs(EARLY_LAUNCH)
    first_token, kv_head = tl.program_id(0).to(tl.int64) * TOKEN_TILE, tl.program_id(1)
    HEAD_SIZE: tl.constexpr = 2 * HALF
    columns = tl.arange(0, HALF_TILE)[None, :]
    tokens = first_token + tl.arange(0, TOKEN_TILE)[:, None]
    mask = (tokens < num_tokens) & (columns < HALF)
    k_positions = tl.load(positions + tokens, tokens < num_tokens, 0)
    slots = tl.load(slot_mapping + tokens, tokens < num_tokens, -1)
    rows = tl.arange(0, TOKEN_TILE * GROUP_TILE)[:, None]
    q_tokens, heads = first_token + rows // GROUP_TILE, rows % GROUP_TILE
    q_mask = (q_tokens < num_tokens) & (heads < GROUP_SIZE) & (columns < HALF)
    q_positions = tl.load(positions + q_tokens, q_tokens < num_tokens, 0)

    q_ptrs = q + q_tokens * Q_STRIDE + (kv_head * GROUP_SIZE + heads) * HEAD_SIZE + columns
    k_ptrs = k + tokens * K_STRIDE + kv_head * HEAD_SIZE + columns
    v_ptrs = v + tokens * V_STRIDE + kv_head * HEAD_SIZE + columns
    q_first, q_second = _load_rotated(
        q_ptrs, q_mask, norm_weights, 0, eps, cos_sin, q_positions, HALF, HALF_TILE
    )
    k_first, k_second = _load_rotated(
        k_ptrs, mask, norm_weights, 1, eps, cos_sin, k_positions, HALF, HALF_TILE
    )
    if HADAMARD_SIZE is not None:
        q_first, q_second = _hadamard(q_first, q_second, HADAMARD_SIZE)
        k_first, k_second = _hadamard(k_first, k_second, HADAMARD_SIZE)
    v_first, v_second = tl.load(v_ptrs, mask, 0.0), tl.load(v_ptrs + HALF, mask, 0.0)
    k_first, v_first = _move_overflow_to_keys(k_first, v_first)
    k_second, v_second = _move_overflow_to_keys(k_second, v_second)
    if kv_scales is not None:  # the queries take the keys' scale, which spares attention a product
        k_scale = tl.load(kv_scales + kv_head)
        v_scale = tl.load(kv_scales + tl.num_programs(1) + kv_head)
        q_first, q_second = q_first * k_scale, q_second * k_scale
        k_first, k_second = k_first / k_scale, k_second / k_scale
        v_first, v_second = v_first / v_scale, v_second / v_scale

    tl.store(q_ptrs, q_first, q_mask)
    tl.store(q_ptrs + HALF, q_second, q_mask)
    mask = mask & (slots >= 0)  # padding has no slot
    blocks = kv_cache + (slots // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
    key_ptrs = blocks + kv_head * HEAD_STRIDE + slots % BLOCK_SIZE * POSITION_STRIDE + columns
    tl.store(key_ptrs, k_first, mask)
    tl.store(key_ptrs + HALF, k_second, mask)
    tl.store(key_ptrs + VALUE_OFFSET, v_first, mask)
    tl.store(key_ptrs + VALUE_OFFSET + HALF, v_second, mask)
