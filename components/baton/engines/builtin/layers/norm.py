"""RMS norm, fused with the residual addition that comes before it."""

from dataclasses import dataclass

import torch

from baton.engines.builtin.layers.backend import Backend


@dataclass(frozen=True)
class RMSNorm:
    weight: torch.Tensor
    eps: float
    backend: Backend

    def __call__(self, residual: torch.Tensor, update: torch.Tensor | None) -> torch.Tensor:
        """Add `update` to `residual` in place, and return the normalized sum."""
        return self.backend.add_rms_norm(residual, update, self.weight, self.eps)
