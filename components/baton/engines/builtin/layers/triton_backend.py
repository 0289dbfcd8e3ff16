"""The `Backend` of Triton kernels. It reads no tensor on the host, so a step can be captured."""

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.decode_attention import decode_attention
from baton.engines.builtin.kernels.elementwise import add_rms_norm, silu_and_mul
from baton.engines.builtin.kernels.prefill_attention import prefill_attention
from baton.engines.builtin.kernels.write_kv import rotate_and_write_kv
from baton.engines.builtin.layers.attention import Attention, AttentionContext

__all__ = ["add_rms_norm", "attention_context", "silu_and_mul"]


def attention_context(cache: KVCache, batch: Batch) -> AttentionContext:
    return _PagedAttention(cache, batch)


class _PagedAttention:
    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache = cache
        self._batch = batch
        self._num_decodes = batch.num_decodes

    def attend(
        self, layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        cache, batch, num_decodes = self._cache, self._batch, self._num_decodes
        rotate_and_write_kv(layer, q, k, v, cache, batch)
        output = q.new_empty(q.shape)
        if num_decodes:
            decode_attention(layer, q, cache, batch, num_decodes, output)
        if num_decodes < len(batch.query_lens):
            prefill_attention(layer, q, cache, batch, num_decodes, output)
        return output
