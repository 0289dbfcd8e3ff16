"""`Ops` in plain PyTorch: the CPU path, and the reference for the kernels."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.layers.backend import Attention
from baton.engines.builtin.models.config import ModelConfig


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    if update is not None:
        residual += update
    return _rms_norm(residual, weight, eps)


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.mul(functional.silu(gate, inplace=True), up)


def attention(
    config: ModelConfig, rope: torch.Tensor, cache: torch.Tensor, batch: Batch
) -> Attention:
    heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
    block_size = cache.shape[4]
    cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
    cos, sin = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
    # Every operation here costs more to dispatch than to do, so indices are made once a step.
    pages, rows = cache.view(-1, block_size * head_dim), cache.view(-1, head_dim)
    first_pages = (batch.slots // block_size).long()[:, None] * cache.shape[1:4].numel()
    own_pages = first_pages + torch.arange(2 * kv_heads, device=cache.device)
    homes = (own_pages * block_size + batch.slots[:, None] % block_size).flatten()
    groups = list(_groups(batch, cache))

    def attend(layer: int, qkv: torch.Tensor, qk_norm: torch.Tensor | None) -> torch.Tensor:
        qkv = qkv.view(qkv.shape[0], -1, head_dim)
        qk, queries = qkv.narrow(1, 0, heads + kv_heads), qkv.narrow(1, 0, heads)
        if qk_norm is not None:
            qk[:, :heads] = _rms_norm(queries, qk_norm[0], config.norm_epsilon)
            qk[:, heads:] = _rms_norm(qk[:, heads:], qk_norm[1], config.norm_epsilon)
        swapped = qk.roll(head_dim // 2, dims=-1)
        qk.mul_(cos).addcmul_(swapped, sin)
        first_page = layer * 2 * kv_heads
        new_rows = qkv.narrow(1, heads, 2 * kv_heads).reshape(-1, head_dim)
        rows[first_page * block_size :].index_copy_(0, homes, new_rows)
        if len(groups) == 1:
            return _attend(queries, pages[first_page:], groups[0]).flatten(1)
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in groups:
            output[group.rows] = _attend(queries[group.rows], pages[first_page:], group)
        return output.flatten(1)

    return attend


def _rms_norm(rows: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rms_norm(rows, weight.shape, weight, eps)


class _Group(NamedTuple):
    """Spans that attend in one call: decode rows of like length, or one longer span."""

    size: int
    kv_heads: int
    rows: torch.Tensor | slice
    pages: torch.Tensor  # [2, size, kv_heads, blocks] indices of layer 0's pages, flattened
    mask: torch.Tensor | None  # None is causal from the start of the sequence


def _attend(queries: torch.Tensor, pages: torch.Tensor, group: _Group) -> torch.Tensor:
    sdpa, (tokens, heads, head_dim) = functional.scaled_dot_product_attention, queries.shape
    shape = (group.size, group.kv_heads, -1, head_dim)
    keys, values = pages.index_select(0, group.pages).view(2, *shape).unbind()
    if tokens == group.size:
        # The heads that share a KV head stand in for positions, so keys are read once.
        return sdpa(queries.view(shape), keys, values, group.mask).reshape(tokens, heads, head_dim)
    by_head = queries.transpose(0, 1)[None]
    causal = group.mask is None
    output = sdpa(by_head, keys, values, group.mask, is_causal=causal, enable_gqa=True)
    return output[0].transpose(0, 1)


def _groups(batch: Batch, cache: torch.Tensor) -> Iterator[_Group]:
    block_size, device = cache.shape[4], cache.device
    seq_lens, cu_seqlens_q = batch.seq_lens.tolist(), batch.cu_seqlens_q.tolist()

    def group(spans: list[int], rows: torch.Tensor | slice, causal: bool = False) -> _Group:
        used = -(-batch.seq_lens[spans] // block_size)
        # Shorter rows repeat their last block, which the mask hides.
        columns = torch.arange(int(used.max()), device=device).minimum(used[:, None] - 1)
        blocks = batch.tables[batch.table_starts[spans, None] + columns].long()
        within_block = torch.arange(2 * cache.shape[3], device=device).view(2, 1, -1, 1)
        pages = blocks[:, None] * cache.shape[1:4].numel() + within_block
        if causal:
            return _Group(len(spans), cache.shape[3], rows, pages.flatten(), None)
        key_positions = torch.arange(blocks.shape[1] * block_size, device=device)
        hidden = key_positions > batch.positions[rows].view(len(spans), 1, -1, 1)
        mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return _Group(len(spans), cache.shape[3], rows, pages.flatten(), mask)

    like_lengths: defaultdict[int, list[int]] = defaultdict(list)
    decode_rows = batch.decode_rows
    for row in range(decode_rows):
        like_lengths[max(seq_lens[row], 2 * block_size).bit_length()].append(row)
    for rows in like_lengths.values():
        yield group(rows, torch.tensor(rows, device=device))
    for span in range(decode_rows, len(seq_lens)):
        whole = 1 < batch.query_lens[span] == seq_lens[span]
        yield group([span], slice(cu_seqlens_q[span], cu_seqlens_q[span + 1]), causal=whole)
