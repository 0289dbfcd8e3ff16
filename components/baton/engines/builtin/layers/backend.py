"""What a device provides for the layers."""

from typing import Protocol

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.attention import AttentionContext
from baton.engines.builtin.layers.fp8 import Weight
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.moe import Experts, ExpertWeights, Routing


class Backend(Protocol):
    @property
    def exact(self) -> bool:
        """Whether a token's bits depend on its sequence alone, and not on the batch or chunk."""

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> Linear: ...

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm."""

    def activate_and_mul(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor: ...

    def soft_cap(self, rows: torch.Tensor, cap: float) -> torch.Tensor:
        """`cap * tanh(rows / cap)`. It may overwrite `rows`."""

    def experts(
        self, weights: ExpertWeights, routing: Routing, activation: Activation
    ) -> Experts: ...

    def attention_context(self, cache: KVCache, batch: Batch) -> AttentionContext:
        """Prepare what every attention layer of this step shares."""


def backend_for(device: torch.device, exact: bool) -> Backend:
    if device.type == "cuda":
        from baton.engines.builtin.layers.triton_backend import TritonBackend  # imports Triton

        return TritonBackend(exact)
    from baton.engines.builtin.layers.cpu_backend import CpuBackend  # loads LLVM

    return CpuBackend(exact)
