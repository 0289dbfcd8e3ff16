"""A model of `transformers` behind the interface that the executor runs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.attention import Attention
from baton.engines.builtin.layers.fp8 import FP8
from baton.engines.builtin.models.fallback.attention import Step, attending
from baton.engines.builtin.models.fallback.modules import HeadTap
from baton.engines.builtin.models.model import ImageEmbeddings, Model


@dataclass(frozen=True, kw_only=True)
class TransformersModel(Model):
    """It sees a step's tokens as one sequence, and only their positions tell them apart."""

    num_states: ClassVar[int] = 1

    module: Any
    attention_layers: list[Attention]
    tap: HeadTap
    takes_cache_position: bool  # older code reads a token's position from there too

    @torch.inference_mode()  # its parameters were made in this mode, and ask for gradients
    def fill_cache(
        self, batch: Batch, cache: KVCache, images: ImageEmbeddings | None = None
    ) -> tuple[torch.Tensor, ...]:
        token_ids, positions = batch.token_ids.long()[None], batch.positions.long()[None]
        inputs = {"input_ids": token_ids, "position_ids": positions}
        if self.takes_cache_position:
            inputs["cache_position"] = positions[0]
        context = self.backend.attention_context(cache, batch)
        with attending(Step(self.attention_layers, context, cache.spec.dtype == FP8)):
            self.module(**inputs, use_cache=False)
        return (self.tap.hidden_states.to(self.dtype).contiguous(),)

    def finish(self, *states: torch.Tensor) -> torch.Tensor:
        return states[0]
