"""The output layer."""

from dataclasses import dataclass

import torch

from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.linear import Linear


@dataclass(frozen=True)
class LMHead:
    linear: Linear
    scale: float
    soft_cap: float | None
    backend: Backend

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = self.linear(hidden_states)
        if self.scale != 1:
            logits *= self.scale
        return logits if self.soft_cap is None else self.backend.soft_cap(logits, self.soft_cap)
