"""A `Backend` in plain PyTorch, which the kernels are compared with."""

import functools
from types import SimpleNamespace

import torch
from torch.nn import functional

from baton.engines.builtin.layers.activation import GELU_TANH, SILU
from baton.engines.builtin.layers.fp8 import FP8, Fp8Weight, expanded

exact = False


def linear(weight, bias=None):
    """With a weight in FP8 it rounds the rows to FP8 too, as a GPU does."""
    matrix = expanded(weight)
    if isinstance(weight, Fp8Weight):
        return lambda rows: functional.linear(_rounded_to_fp8(rows), matrix, bias)
    return functools.partial(functional.linear, weight=matrix, bias=bias)


def _rounded_to_fp8(rows):
    largest = rows.float().abs().amax(dim=-1, keepdim=True).clamp(2**-60)
    return ((rows * (largest.new_tensor(448) / largest)).to(FP8).float() * (largest / 448)).to(rows)


def add_rms_norm(residual, update, weight, eps):
    if update is not None:
        residual += update
    return torch.rms_norm(residual, weight.shape, weight, eps)


def activate_and_mul(gate_up, activation):
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == SILU:
        return functional.silu(gate) * up
    if activation == GELU_TANH:
        return functional.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(gate * activation.slope) * (up + activation.offset)


def soft_cap(rows, cap):
    return torch.tanh(rows / cap) * cap


def experts(weights, routing, activation):
    def expert(index, row):
        index -= weights.first_expert
        if not 0 <= index < weights.down.shape[0]:
            return torch.zeros_like(row)
        gate_up, down, *biases = (None if each is None else each[index] for each in weights[:4])
        inner = activate_and_mul(linear(gate_up, biases[0])(row), activation)
        return linear(down, biases[1])(inner)

    def mix(row, logits):
        chosen = sorted(range(len(logits)), key=lambda index: -logits[index])[: routing.top_k]
        shares = logits[chosen].softmax(0) if routing.normalize else logits.softmax(0)[chosen]
        return sum(share * expert(index, row) for share, index in zip(shares, chosen, strict=True))

    return lambda rows, logits: torch.stack(list(map(mix, rows, logits)))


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
    if pages.dtype == FP8:
        mixing = _hadamard_matrix(layer.head_size).to(q)
        q, k = q @ mixing, k @ mixing
    slots = batch.slot_mapping.long()
    scales = 1 if layer.kv_scales is None else layer.kv_scales.T[:, :, None]
    new = torch.stack((k, v), dim=2) / scales
    new = new.clamp(-448, 448) if pages.dtype == FP8 else new
    pages[slots // block_size, :, :, slots % block_size] = new.to(pages.dtype)

    outputs = []
    for queries, length, table_start in zip(
        q.split(batch.query_lens), batch.seq_lens, batch.block_table_starts, strict=True
    ):
        positions = torch.arange(length)
        blocks = batch.block_tables[table_start + positions // block_size].long()
        stored = pages[blocks, :, :, positions % block_size].to(q.dtype)
        keys, values = (stored * scales).permute(2, 1, 0, 3)
        distances = positions[-len(queries) :, None] - positions
        visible = (distances >= 0) & (distances < (layer.window or length))
        output = _weighted_values(layer, queries.transpose(0, 1), keys, values, visible)
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _hadamard_matrix(head_size):
    pair, groups, inner = torch.tensor([[1, 1], [1, -1]]) / 2**0.5, head_size // 2, torch.eye(1)
    while groups % 2 == 0:
        groups, inner = groups // 2, torch.kron(pair, inner)
    return torch.kron(pair, torch.kron(torch.eye(groups), inner))


def _weighted_values(layer, queries, keys, values, visible):
    if layer.soft_cap is None and layer.sinks is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=layer.scale, enable_gqa=True
        )
    keys, values = (each.repeat_interleave(len(queries) // len(keys), 0) for each in (keys, values))
    scores = queries @ keys.mT * layer.scale
    scores = scores if layer.soft_cap is None else soft_cap(scores, layer.soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat((scores, layer.sinks[:, None, None].expand(-1, len(visible), 1)), dim=2)
    return scores.softmax(dim=2)[:, :, : keys.shape[1]] @ values


def _rotate(heads, cos_sin):
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), cos_sin.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads)
