"""The `Backend` in plain PyTorch: the CPU path, and the reference for the kernels."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.attention import Attention, AttentionContext
from baton.engines.builtin.layers.cpu_linear import CpuLinear
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.rotary import RotaryEmbedding

exact = False


def linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
    return CpuLinear(weight, bias)


def add_rms_norm(
    residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    if update is not None:
        residual += update
    return _rms_norm(residual, weight, eps)


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.mul(functional.silu(gate, inplace=True), up)


def attention_context(cache: KVCache, batch: Batch) -> AttentionContext:
    return _PagedAttention(cache, batch)


class _SubBatch(NamedTuple):
    """Sequences that attend in one call: decodes of similar length, or one prefill."""

    num_seqs: int
    token_rows: torch.Tensor | slice
    read_indices: torch.Tensor
    mask: torch.Tensor | None  # None is causal from the start of the sequence


class _PagedAttention:
    """Each operation here costs more to dispatch than to do, so indices are made once a step."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache = cache
        self._batch = batch
        self._write_indices = cache.write_indices(batch.slot_mapping)
        self._sub_batches = list(self._split_batch())
        self._cos_sin: dict[RotaryEmbedding, tuple[torch.Tensor, torch.Tensor]] = {}

    def attend(
        self, layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        num_heads, num_kv_heads = layer.num_heads, layer.num_kv_heads
        # Joined, queries and keys are rotated together, and keys and values are written together.
        qkv = torch.cat((q, k, v), dim=1).view(q.shape[0], -1, layer.head_size)
        qk, queries = qkv.narrow(1, 0, num_heads + num_kv_heads), qkv.narrow(1, 0, num_heads)
        if layer.qk_norm is not None:
            (q_weight, k_weight), eps = layer.qk_norm
            qk[:, :num_heads] = _rms_norm(queries, q_weight, eps)
            qk[:, num_heads:] = _rms_norm(qk[:, num_heads:], k_weight, eps)
        if layer.rotary is not None:
            self._rotate(qk, layer.rotary)
        keys_and_values = qkv.narrow(1, num_heads, 2 * num_kv_heads)
        self._cache.write(layer.layer_index, self._write_indices, keys_and_values)
        if len(self._sub_batches) == 1:
            return self._attend(layer, queries, self._sub_batches[0]).flatten(1)
        output = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for part in self._sub_batches:
            output[part.token_rows] = self._attend(layer, queries[part.token_rows], part)
        return output.flatten(1)

    def _rotate(self, heads: torch.Tensor, rotary: RotaryEmbedding) -> None:
        if rotary not in self._cos_sin:
            cos, sin = rotary.cos_sin[self._batch.positions, None].chunk(2, dim=-1)
            self._cos_sin[rotary] = torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)
        cos, sin = self._cos_sin[rotary]
        swapped = heads.roll(heads.shape[-1] // 2, dims=-1)
        heads.mul_(cos).addcmul_(swapped, sin)

    def _attend(self, layer: Attention, queries: torch.Tensor, part: _SubBatch) -> torch.Tensor:
        sdpa, scale = functional.scaled_dot_product_attention, layer.scale
        keys, values = self._cache.read(layer.layer_index, part.read_indices, part.num_seqs)
        if queries.shape[0] == part.num_seqs:
            # The heads that share a KV head stand in for positions, so that keys are read once.
            grouped = queries.view(part.num_seqs, layer.num_kv_heads, -1, layer.head_size)
            return sdpa(grouped, keys, values, part.mask, scale=scale).reshape(queries.shape)
        by_head, causal = queries.transpose(0, 1)[None], part.mask is None
        output = sdpa(
            by_head, keys, values, part.mask, is_causal=causal, scale=scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)

    def _split_batch(self) -> Iterator[_SubBatch]:
        batch, block_size = self._batch, self._cache.spec.block_size
        seq_lens, cu_seqlens_q = batch.seq_lens, [0, *itertools.accumulate(batch.query_lens)]
        by_length: defaultdict[int, list[int]] = defaultdict(list)
        num_decodes = batch.shape.num_decodes
        for seq in range(num_decodes):
            by_length[max(seq_lens[seq], 2 * block_size).bit_length()].append(seq)
        for seqs in by_length.values():
            yield self._sub_batch(seqs, torch.tensor(seqs, device=self._cache.device), causal=False)
        for seq in range(num_decodes, len(seq_lens)):
            token_rows = slice(cu_seqlens_q[seq], cu_seqlens_q[seq + 1])
            yield self._sub_batch(
                [seq], token_rows, causal=1 < batch.query_lens[seq] == seq_lens[seq]
            )

    def _sub_batch(
        self, seqs: list[int], token_rows: torch.Tensor | slice, causal: bool
    ) -> _SubBatch:
        batch, cache, block_size = self._batch, self._cache, self._cache.spec.block_size
        last_blocks = torch.tensor([(batch.seq_lens[seq] - 1) // block_size for seq in seqs])
        table_starts = torch.tensor([batch.block_table_starts[seq] for seq in seqs])
        # A shorter sequence repeats its last block, which the mask hides.
        columns = torch.arange(int(last_blocks.max()) + 1, device=cache.device)
        columns = columns.minimum(last_blocks[:, None])
        block_tables = batch.block_tables[table_starts[:, None] + columns]
        mask = None
        if not causal:
            key_positions = torch.arange(block_tables.shape[1] * block_size, device=cache.device)
            hidden = key_positions > batch.positions[token_rows].view(len(seqs), 1, -1, 1)
            mask = torch.zeros_like(hidden, dtype=cache.spec.dtype).masked_fill_(hidden, -torch.inf)
        return _SubBatch(len(seqs), token_rows, cache.read_indices(block_tables), mask)


def _rms_norm(rows: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rms_norm(rows, weight.shape, weight, eps)
