"""The feed-forward layer."""

from dataclasses import dataclass

import torch

from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.linear import Linear


@dataclass(frozen=True)
class GatedMLP:
    gate_up_proj: Linear
    down_proj: Linear
    activation: Activation
    backend: Backend

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        gate_up = self.gate_up_proj(hidden_states)
        return self.down_proj(self.backend.activate_and_mul(gate_up, self.activation))
