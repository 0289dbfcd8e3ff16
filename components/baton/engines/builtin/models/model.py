"""What the executor needs of a model, be it of a native family or of `transformers`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache, KVCacheSpec
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.lm_head import LMHead
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.ranks.group import ALONE, RankGroup
from baton.transfer.block_parts import held_heads


class ImageEmbeddings(NamedTuple):
    """Inputs that replace the token embeddings of some of a batch's tokens."""

    token_indices: torch.Tensor
    embeddings: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    num_states: ClassVar[int]  # how many tensors `fill_cache` returns

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    lm_head: LMHead
    backend: Backend
    fingerprint: str  # equal for models whose KV cache is interchangeable
    is_tied: bool = False  # whether the output layer was made from the embeddings
    ranks: RankGroup = ALONE
    waits_for_device: bool = False  # if so, no CUDA graph can hold its step
    inexact_part: str | None = None  # one whose bits are known to follow the batch

    def kv_cache_spec(self, block_size: int) -> KVCacheSpec:
        config = self.config
        heads = held_heads(config.num_kv_heads, self.ranks.rank, self.ranks.size)
        sizes = (config.num_hidden_layers, len(heads), config.head_size, block_size)
        return KVCacheSpec(*sizes, self.kv_dtype)

    def new_states(self, num_tokens: int) -> torch.Tensor:
        """Zeros in the shape of what `fill_cache` returns."""
        shape = (self.num_states, num_tokens, self.config.hidden_size)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def __call__(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> torch.Tensor:
        """Write the batch's keys and values to `cache`, and return the hidden states."""
        return self.finish(*self.fill_cache(batch, cache, images))

    @abstractmethod
    def fill_cache(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> tuple[torch.Tensor, ...]:
        """All up to the last attention. Only a token whose logits are needed has to go further."""

    @abstractmethod
    def finish(self, *states: torch.Tensor) -> torch.Tensor:
        """The hidden states, from any rows of what `fill_cache` returned."""
