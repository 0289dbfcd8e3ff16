"""A mixture of experts: each token takes the few feed-forward layers that a router picks for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from baton.engines.builtin.layers.fp8 import Weight
from baton.engines.builtin.layers.linear import Linear


class Routing(NamedTuple):
    """A token's experts are those with its highest logits. Of equal ones, the first comes first."""

    num_experts: int
    top_k: int
    normalize: bool = True  # whether the softmax is over the chosen experts alone, or over all


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [expert, the gate's outputs and then those of `up`, input]
    down: Weight  # [expert, output, input]
    gate_up_bias: torch.Tensor | None = None  # [expert, output]
    down_bias: torch.Tensor | None = None
    first_expert: int = 0  # a rank may hold only some, and the others then add nothing to its sum


# From hidden states and the router's logits to the weighted sum of each token's experts.
Experts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Linear
    experts: Experts

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.experts(hidden_states, self.router(hidden_states))
