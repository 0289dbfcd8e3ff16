"""Normalizes and rotates queries and keys, and writes keys and values to the cache."""

import math

import torch

from baton.arithmetic import ceil_div
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache, KVStrides
from baton.engines.builtin.kernels.cpu.elementwise import PROGRAM_ROWS
from baton.engines.builtin.kernels.cpu.launch import Kernel
from baton.engines.builtin.kernels.cpu.program import Pointer, Program
from baton.engines.builtin.kernels.cpu.values import Value
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8, hadamard_size


def rotate_and_write_kv(
    layer: Attention,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: KVCache,
    batch: Batch,
) -> None:
    """The queries are changed in place."""
    assert q.stride(1) == k.stride(1) == v.stride(1) == 1
    norm_weights, eps = layer.qk_norm or (None, 0.0)
    _rotate_and_write_kv(
        ceil_div(len(q), PROGRAM_ROWS),
        *(q, q.stride(0), k, k.stride(0), v, v.stride(0)),
        cache.layers[layer.layer_index],
        batch.positions,
        batch.slot_mapping,
        None if layer.rotary is None else layer.rotary.cos_sin,
        norm_weights,
        layer.kv_scales,
        len(q),
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        head_size=layer.head_size,
        block_size=cache.spec.block_size,
        strides=cache.strides,
        eps=eps,
    )


@Kernel
def _rotate_and_write_kv(
    program: Program,
    q: Pointer,
    q_stride: Value,
    k: Pointer,
    k_stride: Value,
    v: Pointer,
    v_stride: Value,
    cache: Pointer,
    positions: Pointer,
    slot_mapping: Pointer,
    cos_sin: Pointer | None,
    norm_weights: Pointer | None,
    kv_scales: Pointer | None,
    num_tokens: Value,
    *,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    block_size: int,
    strides: KVStrides,
    eps: float,
) -> None:
    half, rotated = head_size // 2, program.scratch(head_size)

    def halves(head: Pointer) -> tuple[Value, Value]:
        return head.load(half), (head + half).load(head_size - half)

    def transform(source: Pointer, target: Pointer, position: Value, norm_row: int) -> None:
        first, second = halves(source)
        if norm_weights is not None:
            squares = (first * first).sum() + (second * second).sum()
            scale = program.full(1) / (squares / head_size + eps).sqrt()
            first_weights, second_weights = halves(norm_weights + norm_row * head_size)
            first, second = first * scale * first_weights, second * scale * second_weights
        if cos_sin is not None:
            cos, sin = halves(cos_sin + position * head_size)
            first, second = first * cos - second * sin, second * cos + first * sin
        if cache.dtype == FP8 and (size := hadamard_size(head_size)) > 1:
            first, second = (first + second) * size**-0.5, (first - second) * size**-0.5
            for stage in range(size.bit_length() - 2):
                first, second = first.butterflies(1 << stage), second.butterflies(1 << stage)
        target.store(first)
        (target + half).store(second)

    for token in program.share(num_tokens, PROGRAM_ROWS):
        position, slot = (positions + token).load(), (slot_mapping + token).load()
        for head in program.range(0, num_heads):
            query = q + token * q_stride + head * head_size
            transform(query, query, position, 0)
        with program.when(slot > -1):
            keys = cache + slot // block_size * strides.block + slot % block_size * strides.position
            for head in program.range(0, num_kv_heads):
                transform(k + token * k_stride + head * head_size, rotated, position, 1)
                key = rotated.load(head_size)
                value = (v + token * v_stride + head * head_size).load(head_size)
                if kv_scales is not None:
                    key /= (kv_scales + head).load()
                    value /= (kv_scales + num_kv_heads + head).load()
                # A masked value has a weight of 0, but 0 times infinity is NaN and would spoil
                # earlier tokens. So an overflow moves to the key, which is never used if masked.
                is_finite = (value - value).equals(0)
                target = keys + head * strides.head
                target.store(key.where(is_finite, math.nan))
                (target + strides.value).store(value.where(is_finite, 0))
