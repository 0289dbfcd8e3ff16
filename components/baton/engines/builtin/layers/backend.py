"""What a device provides for the layers, apart from matrix products."""

from typing import Protocol

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.attention import AttentionContext


class Backend(Protocol):
    """A module with these functions: `torch_backend` anywhere, or `triton_backend` on a GPU."""

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def silu_and_mul(self, gate_up: torch.Tensor) -> torch.Tensor: ...

    def attention_context(self, cache: KVCache, batch: Batch) -> AttentionContext:
        """Prepare what every attention layer of this step shares."""


def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from baton.engines.builtin.layers import triton_backend  # imports Triton

        return triton_backend
    from baton.engines.builtin.layers import torch_backend

    return torch_backend
