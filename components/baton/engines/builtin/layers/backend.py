"""The steps of a decoder layer that are not matrix products."""

from typing import Protocol

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.models.config import ModelConfig


class Attention(Protocol):
    def __call__(self, layer: int, qkv: torch.Tensor, qk_norm: torch.Tensor | None) -> torch.Tensor:
        """Rotate queries and keys, store keys and values, and attend. May overwrite `qkv`."""


class Ops(Protocol):
    """A module with these functions: `plain_ops` anywhere, `fused_ops` on a GPU."""

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def silu_and_mul(self, gate_up: torch.Tensor) -> torch.Tensor: ...

    def attention(
        self, config: ModelConfig, rope: torch.Tensor, cache: torch.Tensor, batch: Batch
    ) -> Attention:
        """Prepare what every layer of this step shares."""


def ops_for(device: torch.device) -> Ops:
    if device.type == "cuda":
        from baton.engines.builtin.layers import triton_backend as fused_ops  # imports Triton

        return fused_ops
    from baton.engines.builtin.layers import torch_backend as plain_ops

    return plain_ops
