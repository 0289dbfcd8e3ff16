"""The element-wise steps of a layer, each fused into one pass over memory."""

import torch
import triton
import triton.language as tl

from baton.engines.builtin.executor.batch import Batch

_GATE_TILE = 1024


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    rows, width = residual.shape
    output = torch.empty_like(residual)
    tile = triton.next_power_of_2(width)
    _add_rms_norm[(rows,)](
        residual, update, weight, output, eps, width, tile, num_warps=8 if tile >= 2048 else 4
    )
    return output


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    _silu_and_mul[(rows, triton.cdiv(width, _GATE_TILE))](gate_up, output, width, _GATE_TILE)
    return output


def rotate_and_store(
    qkv: torch.Tensor,
    qk_norm: torch.Tensor | None,
    eps: float,
    rope: torch.Tensor,
    pages: torch.Tensor,
    batch: Batch,
) -> None:
    """Normalize and rotate the queries in place, and put the keys and values into `pages`."""
    _, _, kv_heads, block_size, head_dim = pages.shape
    group = qkv.shape[1] // head_dim // kv_heads - 2
    _rotate_and_store[(len(qkv), kv_heads)](
        qkv,
        qk_norm,
        rope,
        batch.positions,
        batch.slots,
        pages,
        eps,
        BLOCK_STRIDE=pages.stride(0),
        BLOCK_SIZE=block_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        GROUP_TILE=triton.next_power_of_2(group),
        HALF=head_dim // 2,
        HALF_TILE=triton.next_power_of_2(head_dim // 2),
        num_warps=1,
    )


@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(residual + offsets, inside, 0.0)
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, inside, 0.0)
    wide = row.to(tl.float32)
    tl.store(output + offsets, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale, inside)
    if update is not None:
        tl.store(residual + offsets, row, inside)


@triton.jit
def _silu_and_mul(
    gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotated(
    heads: tl.tensor,
    inside: tl.tensor,
    norm: tl.tensor,
    NORM_ROW: tl.constexpr,
    eps: float,
    angles: tl.tensor,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of some heads, given pointers to the first halves."""
    columns = tl.arange(0, HALF_TILE)[None, :]
    first = tl.load(heads, inside, 0.0).to(tl.float32)
    second = tl.load(heads + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        scale = tl.rsqrt(squares / (2 * HALF) + eps)
        weights = norm + NORM_ROW * 2 * HALF + columns
        first *= scale * tl.load(weights, columns < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(weights + HALF, columns < HALF, 0.0).to(tl.float32)
    cos = tl.load(angles + columns, columns < HALF, 0.0)
    sin = tl.load(angles + HALF + columns, columns < HALF, 0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    qk_norm: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    eps: float,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """One program for each token and KV head, with the query heads that share it."""
    token, kv_head = tl.program_id(0), tl.program_id(1)
    DIM: tl.constexpr = 2 * HALF
    columns = tl.arange(0, HALF_TILE)[None, :]
    in_head = columns < HALF
    row = qkv + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * DIM) + columns
    angles = rope + tl.load(positions + token) * DIM
    slot = tl.load(slots + token)

    members = tl.arange(0, GROUP_TILE)[:, None]
    queries = row + (kv_head * GROUP + members) * DIM
    in_group = in_head & (members < GROUP)
    key = row + (GROUP * KV_HEADS + kv_head) * DIM
    query_first, query_second = _rotated(
        queries, in_group, qk_norm, 0, eps, angles, HALF, HALF_TILE
    )
    key_first, key_second = _rotated(key, in_head, qk_norm, 1, eps, angles, HALF, HALF_TILE)
    value_first = tl.load(key + KV_HEADS * DIM, in_head, 0.0)
    value_second = tl.load(key + KV_HEADS * DIM + HALF, in_head, 0.0)

    tl.store(queries, query_first, in_group)
    tl.store(queries + HALF, query_second, in_group)
    if slot < 0:  # padding
        return
    block = pages + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
    key_home = block + (kv_head * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM + columns
    value_home = key_home + KV_HEADS * BLOCK_SIZE * DIM
    tl.store(key_home, key_first, in_head)
    tl.store(key_home + HALF, key_second, in_head)
    tl.store(value_home, value_first, in_head)
    tl.store(value_home + HALF, value_second, in_head)
