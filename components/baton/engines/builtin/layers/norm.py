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

    def normalize(self, rows: torch.Tensor) -> torch.Tensor:
        return self(rows.contiguous(), None)


def add_only(residual: torch.Tensor, update: torch.Tensor | None) -> torch.Tensor:
    """Takes the place of a norm in a layer that has none before its attention and its MLP."""
    return residual if update is None else residual.add_(update)
