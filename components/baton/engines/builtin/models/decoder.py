"""The decoder-only transformer that every native family's layers are stacked into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.attention import AttentionContext, SelfAttention
from baton.engines.builtin.layers.linear import Transform
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.layers.sharded import Embedding
from baton.engines.builtin.models.model import ImageEmbeddings, Model

AddAndNorm = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class DecoderLayer:
    """Each half adds the last `update` to `residual` in place, and returns its own update.

    The addition is left to the next half so that it can be fused with that half's norm.
    """

    attention_norm: AddAndNorm
    self_attention: SelfAttention
    mlp_norm: AddAndNorm
    mlp: Transform
    # Some families normalize or scale each half's update.
    after_attention: Transform | None = None
    after_mlp: Transform | None = None

    def attend(
        self, residual: torch.Tensor, update: torch.Tensor | None, context: AttentionContext
    ) -> torch.Tensor:
        update = self.self_attention(self.attention_norm(residual, update), context)
        return update if self.after_attention is None else self.after_attention(update)

    def feed_forward(self, residual: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        update = self.mlp(self.mlp_norm(residual, update))
        return update if self.after_mlp is None else self.after_mlp(update)


@dataclass(frozen=True, kw_only=True)
class Decoder(Model):
    num_states: ClassVar[int] = 2

    embed_tokens: Embedding
    layers: list[DecoderLayer]
    norm: RMSNorm

    def fill_cache(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> tuple[torch.Tensor, ...]:
        context = self.backend.attention_context(cache, batch)
        residual = self.embed_tokens(batch.token_ids)
        if self.config.embedding_scale != 1:
            residual *= self.config.embedding_scale
        if images is not None:
            residual.index_copy_(0, images.token_indices, images.embeddings)
        update = None
        for layer in self.layers[:-1]:
            update = layer.feed_forward(residual, layer.attend(residual, update, context))
        return residual, self.layers[-1].attend(residual, update, context)

    def finish(self, *states: torch.Tensor) -> torch.Tensor:
        residual, update = states
        return self.norm(residual, self.layers[-1].feed_forward(residual, update))
