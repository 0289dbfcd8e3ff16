"""The `Backend` of the CPU's kernels."""

from dataclasses import dataclass

import torch

from baton.contract import StartError
from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels.cpu import elementwise
from baton.engines.builtin.kernels.cpu.attention import QueryTiles, attention, tile_queries
from baton.engines.builtin.kernels.cpu.target import TARGET
from baton.engines.builtin.kernels.cpu.write_kv import rotate_and_write_kv
from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.attention import Attention, AttentionContext
from baton.engines.builtin.layers.cpu_experts import CpuExperts
from baton.engines.builtin.layers.cpu_linear import CpuLinear
from baton.engines.builtin.layers.fp8 import Weight, expanded
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.moe import Experts, ExpertWeights, Routing
from baton.engines.builtin.layers.onednn_linear import OneDnnLinear, packing_works


@dataclass(frozen=True)
class CpuBackend:
    exact: bool

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> Linear:
        weight = expanded(weight)
        if weight.dtype == torch.float16 and not TARGET.has_float16:
            raise StartError("float16 needs a processor with AVX2; use --dtype float32 or bfloat16")
        # oneDNN multiplies in bfloat16 on processors that have instructions for it.
        if not self.exact and weight.dtype == torch.bfloat16 and packing_works(weight.dtype):
            return OneDnnLinear(weight, bias)
        return CpuLinear(weight, bias)

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        return elementwise.add_rms_norm(residual, update, weight, eps)

    def activate_and_mul(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        return elementwise.activate_and_mul(gate_up, activation)

    def soft_cap(self, rows: torch.Tensor, cap: float) -> torch.Tensor:
        return elementwise.soft_cap(rows, cap)

    def experts(self, weights: ExpertWeights, routing: Routing, activation: Activation) -> Experts:
        return CpuExperts(weights, routing, activation)

    def attention_context(self, cache: KVCache, batch: Batch) -> AttentionContext:
        return _PagedAttention(cache, batch)


class _PagedAttention:
    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache = cache
        self._batch = batch
        self._tiles: dict[int, list[QueryTiles]] = {}  # by the heads that share a KV head

    def attend(
        self, layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        cache, batch, group_size = self._cache, self._batch, layer.num_heads // layer.num_kv_heads
        if group_size not in self._tiles:
            self._tiles[group_size] = tile_queries(batch, group_size)
        rotate_and_write_kv(layer, q, k, v, cache, batch)
        return attention(layer, q, cache, batch, self._tiles[group_size])
