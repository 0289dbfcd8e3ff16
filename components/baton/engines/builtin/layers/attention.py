"""Causal attention over the paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from baton.engines.builtin.layers.linear import Linear, Transform
from baton.engines.builtin.layers.rotary import RotaryEmbedding


class QKNorm(NamedTuple):
    """An RMS norm of each query head and each key head."""

    weights: torch.Tensor  # [2, head_size]: for queries, then for keys
    eps: float


class AttentionContext(Protocol):
    """One step's batch and KV cache, as a backend has prepared them."""

    def attend(
        self, layer: "Attention", q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor: ...


@dataclass(frozen=True, eq=False)
class Attention:
    """With `qk_norm` or `rotary`, a backend applies them in the kernel that writes the cache.

    A model that applies its own, as those of `transformers` do, leaves both out.
    """

    layer_index: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary: RotaryEmbedding | None = None
    qk_norm: QKNorm | None = None
    window: int | None = None  # a query sees that many keys, its own included
    soft_cap: float | None = None  # a score becomes `soft_cap * tanh(score / soft_cap)`
    sinks: torch.Tensor | None = None  # for each head, a score that takes weight and has no value
    # `[key or value, KV head]`. An FP8 cache holds each divided by its scale, which is 1 if None.
    kv_scales: torch.Tensor | None = None

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: AttentionContext
    ) -> torch.Tensor:
        """Store `k` and `v`, and attend. All are `[token, head * dim]`. It may overwrite `q`."""
        return context.attend(self, q, k, v)


class SelfAttention:
    """Attention between its projections, with those of q, k and v joined into one product."""

    def __init__(
        self,
        qkv_proj: Linear,
        attention: Attention,
        o_proj: Linear,
        norms: tuple[Transform, Transform] | None = None,
    ) -> None:
        """`norms` are for all of a token's queries together, and for all of its keys."""
        self._norms = norms
        self._qkv_proj = qkv_proj
        self._attention = attention
        self._o_proj = o_proj
        kv_size = attention.num_kv_heads * attention.head_size
        self._sizes = (attention.num_heads * attention.head_size, kv_size, kv_size)

    def __call__(self, hidden_states: torch.Tensor, context: AttentionContext) -> torch.Tensor:
        q, k, v = torch.split_with_sizes(self._qkv_proj(hidden_states), self._sizes, dim=1)
        if self._norms is not None:
            q, k = self._norms[0](q), self._norms[1](k)
        return self._o_proj(self._attention(q, k, v, context))
