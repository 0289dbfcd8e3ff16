"""The forward pass."""

from typing import NamedTuple

import torch
from torch.nn import functional

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.layers.backend import Ops, ops_for
from baton.engines.builtin.layers.rotary import rope_table
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.weights import Weights


class ImageRows(NamedTuple):
    """Inputs that stand in for those of some of a batch's tokens."""

    indices: torch.Tensor
    embeddings: torch.Tensor


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops | None = None) -> None:
        self.config = config
        self.weights = weights
        self.device = weights.embedding.device
        self.dtype = weights.embedding.dtype
        self._ops = ops or ops_for(self.device)
        self._rope = rope_table(config).to(self.device)

    def new_cache(self, num_blocks: int, block_size: int) -> torch.Tensor:
        """Block-major, so that one block of every layer moves as one piece of memory."""
        config = self.config
        shape = (num_blocks, config.layers, 2, config.kv_heads, block_size, config.head_dim)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def hidden_states(
        self, batch: Batch, cache: torch.Tensor, images: ImageRows | None = None
    ) -> torch.Tensor:
        """Store the batch's keys and values in `cache`; return each token's input to the head."""
        ops, eps = self._ops, self.config.norm_epsilon
        attend = ops.attention(self.config, self._rope, cache, batch)
        residual = functional.embedding(batch.token_ids, self.weights.embedding)
        if images is not None:
            residual.index_copy_(0, images.indices, images.embeddings)
        update = None
        for index, layer in enumerate(self.weights.layers):
            normed = ops.add_rms_norm(residual, update, layer.attention_norm, eps)
            update = layer.out(attend(index, layer.qkv(normed), layer.qk_norm))
            normed = ops.add_rms_norm(residual, update, layer.mlp_norm, eps)
            update = layer.down(ops.silu_and_mul(layer.gate_up(normed)))
        return ops.add_rms_norm(residual, update, self.weights.final_norm, eps)
