"""Inputs for the kernels of either device."""

import dataclasses
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.layers.activation import GELU_TANH, SILU, Activation
from baton.engines.builtin.layers.attention import Attention, QKNorm
from baton.engines.builtin.layers.fp8 import FP8, Fp8Weight
from baton.engines.builtin.layers.moe import ExpertWeights, Routing
from tests.support.paged import scattered_tables, scheduled

CLAMPED = Activation(1.7, offset=1.0, limit=1.5)
ACTIVATIONS = {"silu": SILU, "gelu": GELU_TANH, "clamped": CLAMPED}
ATTENTION_VARIANTS = {
    "window-1": {"window": 1},
    "window-and-cap": {"window": 70, "soft_cap": 1.5},
    "window-and-sinks": {"window": 33, "sinks": True},
}
# (tokens, routing, activation, whether there are biases)
EXPERT_CASES = {
    "one-token": (1, Routing(12, 4), SILU, False),
    "biased": (19, Routing(5, 2), CLAMPED, True),
    "crowded": (150, Routing(3, 2, normalize=False), GELU_TANH, False),
}


def rounded(*shape, dtype):
    """Random float32 values that `dtype` holds exactly."""
    return torch.randn(shape).to(dtype).float()


def attention_case(
    spans, heads, kv_heads, head_dim, block_size, dtype, rotates=True, fp8=False, **variant
):
    tables, num_blocks = scattered_tables([cached + new for cached, new in spans], block_size)
    angles = torch.rand(max(map(sum, spans)), head_dim // 2) * 6
    return SimpleNamespace(
        heads=heads,
        variant=variant,
        fp8=fp8,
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
    spec = dataclasses.replace(case.spec, dtype=FP8 if case.fp8 else qkv.dtype)
    cache = KVCache(spec, len(case.blocks), qkv.device)
    cache.blocks.copy_(case.blocks)
    rotary = None if case.cos_sin is None else Mock(cos_sin=case.cos_sin.to(qkv.device))
    qk_norm = None if norm_weights is None else QKNorm(norm_weights.to(qkv), 0.1)
    size = spec.head_size
    layer = Attention(1, case.heads, spec.num_kv_heads, size, size**-0.5, rotary, qk_norm)
    layer = with_variant(layer, qkv.device, **case.variant)
    q, k, v = qkv.split([case.heads * size, *[spec.num_kv_heads * size] * 2], dim=1)
    return layer(q, k, v, backend.attention_context(cache, batch)), cache.blocks.float().cpu()


def with_variant(layer, device, sinks=False, kv_scales=None, **fields):
    if kv_scales is not None:
        fields["kv_scales"] = torch.tensor(kv_scales, device=device)
    scores = torch.linspace(-1, 4, layer.num_heads, device=device) if sinks else None
    return dataclasses.replace(layer, sinks=scores, **fields)


def fp8_weight(*shape, blocks=False):
    """A function of the device and the number type. Its scales are far from alike."""
    bits = torch.randn(shape).to(FP8).view(torch.uint8)
    scales = (torch.rand(*shape[:-1], -(-shape[-1] // 128) if blocks else 1) + 0.1) / 8
    return lambda device, dtype: Fp8Weight(bits.to(device), scales.to(device), dtype)


def experts_case(name, dtype, width=72, size=40, fp8=None):
    """Its logits have ties. `fp8` is "rows" or "blocks", for what the weights' scales are for."""
    num_tokens, routing, activation, biased = EXPERT_CASES[name]
    count = routing.num_experts
    weights = [rounded(count, 2 * size, width, dtype=dtype) / 8]
    weights += [rounded(count, width, size, dtype=dtype) / 8]
    weights += [rounded(count, outputs, dtype=dtype) for outputs in (2 * size, width) if biased]
    rows, logits = rounded(num_tokens, width, dtype=dtype), torch.randn(num_tokens, count).round()
    shapes = [each.shape for each in weights[:2] if fp8]
    in_fp8 = [fp8_weight(*shape, blocks=fp8 == "blocks") for shape in shapes]

    def run(backend, device="cpu", dtype=dtype, tokens=slice(None), held=slice(0, None)):
        plain = (each.to(device, dtype) for each in weights[len(in_fp8) :])
        moved = ExpertWeights(*(make(device, dtype) for make in in_fp8), *plain)
        moved = ExpertWeights(*(None if w is None else w[held] for w in moved[:4]), held.start)
        inputs = (each[tokens].to(device, dtype, copy=True) for each in (rows, logits))
        return backend.experts(moved, routing, activation)(*inputs)

    return SimpleNamespace(rows=rows, logits=logits, run=run)
