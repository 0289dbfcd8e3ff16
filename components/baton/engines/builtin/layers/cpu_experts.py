"""Experts on a CPU. The tokens are sorted by expert, so that each weight is read once."""

import torch

from baton.engines.builtin.kernels.cpu.elementwise import activate_and_mul
from baton.engines.builtin.kernels.cpu.matmul import row_blocks
from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.cpu_linear import CpuLinear
from baton.engines.builtin.layers.fp8 import expanded
from baton.engines.builtin.layers.moe import ExpertWeights, Routing


class CpuExperts:
    def __init__(self, weights: ExpertWeights, routing: Routing, activation: Activation) -> None:
        self._gate_up = CpuLinear(expanded(weights.gate_up), weights.gate_up_bias)
        self._down = CpuLinear(expanded(weights.down), weights.down_bias)
        self._first_expert, self._num_held = weights.first_expert, weights.down.shape[0]
        self._routing = routing
        self._activation = activation

    def __call__(self, hidden_states: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        _, top_k, normalize = self._routing
        logits, experts = logits.float().sort(dim=1, descending=True, stable=True)
        shares = (logits[:, :top_k] if normalize else logits).softmax(dim=1)[:, :top_k]
        experts, order = (experts[:, :top_k].flatten() - self._first_expert).sort()
        is_held = (experts >= 0) & (experts < self._num_held)
        experts, order = experts[is_held], order[is_held]
        outputs = hidden_states.new_zeros(shares.numel(), hidden_states.shape[1])
        if len(order):
            blocks = row_blocks(experts.bincount().tolist())
            gate_up = self._gate_up(hidden_states[order // top_k], blocks)
            outputs[order] = self._down(activate_and_mul(gate_up, self._activation), blocks)
        terms = outputs.view(len(shares), top_k, -1) * shares[:, :, None]
        total, *others = terms.unbind(1)
        for term in others:  # `Tensor.sum` chooses its order by the shape
            total += term
        return total.to(hidden_states.dtype).contiguous()
