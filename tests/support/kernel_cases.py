"""Inputs for the kernels of either device."""

import dataclasses
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.layers.attention import Attention, QKNorm
from tests.support.paged import scattered_tables, scheduled


def rounded(*shape, dtype):
    """Random float32 values that `dtype` holds exactly."""
    return torch.randn(shape).to(dtype).float()


def attention_case(spans, heads, kv_heads, head_dim, block_size, dtype, rotates=True):
    tables, num_blocks = scattered_tables([cached + new for cached, new in spans], block_size)
    angles = torch.rand(max(map(sum, spans)), head_dim // 2) * 6
    return SimpleNamespace(
        heads=heads,
        spec=KVCacheSpec(2, kv_heads, head_dim, block_size, dtype),
        cos_sin=torch.cat((angles.cos(), angles.sin()), dim=1) if rotates else None,
        spans=[
            scheduled([0] * new, cached, table, block_size)
            for (cached, new), table in zip(spans, tables, strict=True)
        ],
        blocks=rounded(num_blocks, 2 * 2 * kv_heads * block_size * head_dim, dtype=dtype),
        qkv=rounded(sum(new for _, new in spans), (heads + 2 * kv_heads) * head_dim, dtype=dtype),
    )


def attend(backend, case, batch, qkv, norm_weights):
    """The output of layer 1 and the cache after it, on the device and in the type of `qkv`."""
    spec = dataclasses.replace(case.spec, dtype=qkv.dtype)
    cache = KVCache(spec, len(case.blocks), qkv.device)
    cache.blocks.copy_(case.blocks)
    rotary = None if case.cos_sin is None else Mock(cos_sin=case.cos_sin.to(qkv.device))
    qk_norm = None if norm_weights is None else QKNorm(norm_weights.to(qkv), 0.1)
    size = spec.head_size
    layer = Attention(1, case.heads, spec.num_kv_heads, size, size**-0.5, rotary, qk_norm)
    q, k, v = qkv.split([case.heads * size, *[spec.num_kv_heads * size] * 2], dim=1)
    return layer(q, k, v, backend.attention_context(cache, batch)), cache.blocks.float().cpu()
