"""`Ops` as Triton kernels. Nothing here reads a tensor on the host, so a step can be captured."""

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.kernels.decode_attention import decode_attention
from baton.engines.builtin.kernels.elementwise import add_rms_norm, rotate_and_store, silu_and_mul
from baton.engines.builtin.kernels.prefill_attention import prefill_attention
from baton.engines.builtin.layers.backend import Attention
from baton.engines.builtin.models.config import ModelConfig

__all__ = ["add_rms_norm", "attention", "silu_and_mul"]


def attention(
    config: ModelConfig, rope: torch.Tensor, cache: torch.Tensor, batch: Batch
) -> Attention:
    decode_rows = batch.decode_rows
    layers = cache.unbind(1)

    def attend(layer: int, qkv: torch.Tensor, qk_norm: torch.Tensor | None) -> torch.Tensor:
        pages = layers[layer]
        rotate_and_store(qkv, qk_norm, config.norm_epsilon, rope, pages, batch)
        output = qkv.new_empty(len(qkv), config.heads * config.head_dim)
        if decode_rows:
            decode_attention(qkv, pages, batch, decode_rows, output)
        if decode_rows < len(batch.query_lens):
            prefill_attention(qkv, pages, batch, decode_rows, output)
        return output

    return attend
