"""The decoder-only transformer that every family's layers are stacked into."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch.nn import functional

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.layers.attention import AttentionContext, SelfAttention
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.mlp import GatedMLP
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.models.config import ModelConfig


class ImageEmbeddings(NamedTuple):
    """Inputs that replace the token embeddings of some of a batch's tokens."""

    token_indices: torch.Tensor
    embeddings: torch.Tensor


class DecoderLayer(Protocol):
    """Each half adds the last `update` to `residual` in place, and returns its own update.

    The addition is left to the next half so that it can be fused with that half's norm.
    """

    def attend(
        self, residual: torch.Tensor, update: torch.Tensor | None, context: AttentionContext
    ) -> torch.Tensor: ...

    def feed_forward(self, residual: torch.Tensor, update: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class PreNormLayer:
    input_norm: RMSNorm
    self_attention: SelfAttention
    post_attention_norm: RMSNorm
    mlp: GatedMLP

    def attend(
        self, residual: torch.Tensor, update: torch.Tensor | None, context: AttentionContext
    ) -> torch.Tensor:
        return self.self_attention(self.input_norm(residual, update), context)

    def feed_forward(self, residual: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.post_attention_norm(residual, update))


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    embed_tokens: torch.Tensor
    layers: list[DecoderLayer]
    norm: RMSNorm
    lm_head: Linear
    backend: Backend
    fingerprint: str  # equal for models whose KV cache is interchangeable

    @property
    def device(self) -> torch.device:
        return self.embed_tokens.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embed_tokens.dtype

    def kv_cache_spec(self, block_size: int) -> KVCacheSpec:
        config = self.config
        return KVCacheSpec(
            len(self.layers), config.num_kv_heads, config.head_size, block_size, self.dtype
        )

    def __call__(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> torch.Tensor:
        """Write the batch's keys and values to `cache`, and return the hidden states."""
        return self.finish(*self.fill_cache(batch, cache, images))

    def fill_cache(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """All up to the last attention. Only a token whose logits are needed has to go further."""
        context = self.backend.attention_context(cache, batch)
        residual = functional.embedding(batch.token_ids, self.embed_tokens)
        if images is not None:
            residual.index_copy_(0, images.token_indices, images.embeddings)
        update = None
        for layer in self.layers[:-1]:
            update = layer.feed_forward(residual, layer.attend(residual, update, context))
        return residual, self.layers[-1].attend(residual, update, context)

    def finish(self, residual: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        """The hidden states, from any rows of what `fill_cache` returned."""
        return self.norm(residual, self.layers[-1].feed_forward(residual, update))
