"""The `Backend` of Triton kernels. It reads no tensor on the host, so a step can be captured."""

import functools
from dataclasses import dataclass

import torch

from baton.engines.builtin.executor.batch import Batch
from baton.engines.builtin.executor.kv_cache import KVCache
from baton.engines.builtin.kernels import elementwise
from baton.engines.builtin.kernels.decode_attention import decode_attention
from baton.engines.builtin.kernels.launch import side_by_side
from baton.engines.builtin.kernels.moe import fused_experts
from baton.engines.builtin.kernels.prefill_attention import prefill_attention
from baton.engines.builtin.kernels.widened_cache import WidenedCache
from baton.engines.builtin.kernels.write_kv import rotate_and_write_kv
from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.attention import Attention, AttentionContext
from baton.engines.builtin.layers.fp8 import Fp8Weight, Weight, expanded, has_fp8
from baton.engines.builtin.layers.gpu_linear import Fp8Linear, GpuLinear
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.moe import Experts, ExpertWeights, Routing


@dataclass(frozen=True)
class TritonBackend:
    exact: bool

    def linear(self, weight: Weight, bias: torch.Tensor | None = None) -> Linear:
        if isinstance(weight := _as_multiplied(weight), Fp8Weight):
            return Fp8Linear(weight, bias, self.exact)
        return GpuLinear(weight, bias, self.exact)

    def add_rms_norm(
        self, residual: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        return elementwise.add_rms_norm(residual, update, weight, eps)

    def activate_and_mul(self, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
        return elementwise.activate_and_mul(gate_up, activation)

    def soft_cap(self, rows: torch.Tensor, cap: float) -> torch.Tensor:
        return rows.div_(cap).tanh_().mul_(cap)

    def experts(self, weights: ExpertWeights, routing: Routing, activation: Activation) -> Experts:
        gate_up, down = _as_multiplied(weights.gate_up), _as_multiplied(weights.down)
        return functools.partial(
            fused_experts, weights._replace(gate_up=gate_up, down=down), routing, activation
        )

    def attention_context(self, cache: KVCache, batch: Batch) -> AttentionContext:
        return _PagedAttention(cache, batch, self.exact)


def _as_multiplied(weight: Weight) -> Weight:
    """FP8 products need a card that has them, and sides that are multiples of 16."""
    is_aligned = not any(size % 16 for size in weight.shape[-2:])
    if isinstance(weight, Fp8Weight) and is_aligned and has_fp8(weight.bits.device):
        return weight
    return expanded(weight)


class _PagedAttention:
    def __init__(self, cache: KVCache, batch: Batch, exact: bool) -> None:
        self._cache = cache
        self._batch = batch
        self._exact = exact
        self._widened = functools.cache(functools.partial(WidenedCache.if_faster, cache, batch))

    def attend(
        self, layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        cache, batch, widened = self._cache, self._batch, self._widened(q.dtype)
        rotate_and_write_kv(layer, q, k, v, cache, batch)
        output = q.new_empty(q.shape)

        def decodes() -> None:
            decode_attention(layer, q, cache, batch, output)

        def prefills() -> None:
            if widened is None:
                prefill_attention(layer, q, cache, batch, output, self._exact)
            else:
                copied = widened.fill(layer)
                prefill_attention(
                    copied, q, widened.cache, widened.batch, output, self._exact, is_widened=True
                )

        if not batch.shape.has_prefills:
            decodes()
        elif not batch.shape.num_decodes:
            prefills()
        else:  # decodes wait for memory and prefills for the tensor cores, so they overlap well
            side_by_side(q.device, decodes, prefills)
        return output
