"""One pass that normalizes and rotates queries and keys, and caches keys and values."""

import torch
import triton
import triton.language as tl

from baton.arithmetic import next_power_of_2
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.launch import launch_options, wait_for_inputs
from baton.engines.builtin.layers.attention import Attention


def rotate_and_write_kv(
    layer: Attention,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: KVCache,
    batch: Batch,
) -> None:
    """`q` is changed in place."""
    group_size = layer.num_heads // layer.num_kv_heads
    norm_weights, eps = layer.qk_norm or (None, 0.0)
    _rotate_and_write_kv[(q.shape[0], layer.num_kv_heads)](
        q,
        k,
        v,
        norm_weights,
        None if layer.rotary is None else layer.rotary.cos_sin,
        batch.positions,
        batch.slot_mapping,
        cache.layers[layer.layer_index],
        eps,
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
        num_warps=1,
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
    position: tl.tensor,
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
        cos_ptrs = cos_sin + position * 2 * HALF + columns
        cos = tl.load(cos_ptrs, columns < HALF, 0.0)
        sin = tl.load(cos_ptrs + HALF, columns < HALF, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _rotate_and_write_kv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    norm_weights: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    kv_cache: tl.tensor,
    eps: float,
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
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """One program for each token and KV head, with the query heads that share it."""
    wait_for_inputs(EARLY_LAUNCH)
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HEAD_SIZE: tl.constexpr = 2 * HALF
    rows, columns = tl.arange(0, GROUP_TILE)[:, None], tl.arange(0, HALF_TILE)[None, :]
    mask = columns < HALF
    q_mask = mask & (rows < GROUP_SIZE)
    position, slot = tl.load(positions + token), tl.load(slot_mapping + token)

    q_ptrs = q + token * Q_STRIDE + (kv_head * GROUP_SIZE + rows) * HEAD_SIZE + columns
    k_ptrs = k + token * K_STRIDE + kv_head * HEAD_SIZE + columns
    v_ptrs = v + token * V_STRIDE + kv_head * HEAD_SIZE + columns
    q_first, q_second = _load_rotated(
        q_ptrs, q_mask, norm_weights, 0, eps, cos_sin, position, HALF, HALF_TILE
    )
    k_first, k_second = _load_rotated(
        k_ptrs, mask, norm_weights, 1, eps, cos_sin, position, HALF, HALF_TILE
    )
    v_first, v_second = tl.load(v_ptrs, mask, 0.0), tl.load(v_ptrs + HALF, mask, 0.0)

    tl.store(q_ptrs, q_first, q_mask)
    tl.store(q_ptrs + HALF, q_second, q_mask)
    if slot < 0:  # padding
        return
    block = kv_cache + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
    key_ptrs = block + kv_head * HEAD_STRIDE + slot % BLOCK_SIZE * POSITION_STRIDE + columns
    tl.store(key_ptrs, k_first, mask)
    tl.store(key_ptrs + HALF, k_second, mask)
    tl.store(key_ptrs + VALUE_OFFSET, v_first, mask)
    tl.store(key_ptrs + VALUE_OFFSET + HALF, v_second, mask)
