"""A `Backend` in plain PyTorch, which the kernels are compared with."""

import functools
from types import SimpleNamespace

import torch
from torch.nn import functional

exact = False


def linear(weight, bias=None):
    return functools.partial(functional.linear, weight=weight, bias=bias)


def add_rms_norm(residual, update, weight, eps):
    if update is not None:
        residual += update
    return torch.rms_norm(residual, weight.shape, weight, eps)


def silu_and_mul(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def attention_context(cache, batch):
    return SimpleNamespace(attend=functools.partial(_attend, cache, batch))


def _attend(cache, batch, layer, q, k, v):
    q, k, v = (each.unflatten(1, (-1, layer.head_size)) for each in (q, k, v))
    if layer.qk_norm is not None:
        weights, eps = layer.qk_norm
        q, k = (add_rms_norm(each, None, weights[row], eps) for row, each in enumerate((q, k)))
    if layer.rotary is not None:
        q, k = (_rotate(each, layer.rotary.cos_sin[batch.positions, None]) for each in (q, k))
    pages, block_size = cache.layers[layer.layer_index], cache.spec.block_size
    slots = batch.slot_mapping.long()
    pages[slots // block_size, :, :, slots % block_size] = torch.stack((k, v), dim=2)

    outputs = []
    for queries, length, table_start in zip(
        q.split(batch.query_lens), batch.seq_lens, batch.block_table_starts, strict=True
    ):
        positions = torch.arange(length)
        blocks = batch.block_tables[table_start + positions // block_size].long()
        keys, values = pages[blocks, :, :, positions % block_size].permute(2, 1, 0, 3)
        visible = positions <= positions[-len(queries) :, None]
        output = functional.scaled_dot_product_attention(
            queries.transpose(0, 1), keys, values, visible, scale=layer.scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _rotate(heads, cos_sin):
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), cos_sin.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads)
