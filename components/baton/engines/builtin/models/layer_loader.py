"""Builds the parts of one decoder layer from the tensors that Hugging Face checkpoints hold."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from baton.engines.builtin.layers.attention import Attention, QKNorm, SelfAttention
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.fp8 import KEY_HEADROOM, Weight, joined, quantized
from baton.engines.builtin.layers.linear import Linear, Transform
from baton.engines.builtin.layers.mlp import GatedMLP
from baton.engines.builtin.layers.moe import ExpertWeights, MixtureOfExperts
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.layers.rotary import RotaryEmbedding
from baton.engines.builtin.layers.sharded import across_heads, summed
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.fp8_tensors import drop_kv_scales, read_kv_scales, read_weight
from baton.engines.builtin.models.sharding import Sharding
from baton.engines.builtin.models.slices import Extent, Slice, selected, whole_shape


def norm_weight(config: ModelConfig, stored: torch.Tensor) -> torch.Tensor:
    """16 bits would lose most of a small weight to the offset."""
    return stored.float() + config.norm_offset if config.norm_offset else stored


@dataclass(frozen=True)
class LayerLoader:
    """A shape may have slices of `sharding`, and then only this rank's share is read."""

    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    rotary: RotaryEmbedding | None
    layer_index: int
    quantizes: bool  # the weights of every product but the router's
    has_fp8_cache: bool
    sharding: Sharding

    def full_name(self, name: str) -> str:
        return f"model.layers.{self.layer_index}.{name}"

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self.full_name(name))

    def tensor(self, name: str, *shape: Extent) -> torch.Tensor:
        return self.checkpoint.tensor(self.full_name(name), *shape)

    def weight(self, name: str, *shape: Extent) -> Weight:
        return self.as_served(self._stored_weight(name, *shape))

    def as_served(self, weight: Weight) -> Weight:
        return quantized(weight) if self.quantizes else weight

    def output_projection(self, name: str, inputs: Slice, has_bias: bool) -> Linear:
        """Each rank multiplies its share of the inputs, and rank 0 adds the bias."""
        weight, bias = self._joined(inputs, {name: self.config.hidden_size}, has_bias)
        ranks = self.sharding.ranks
        return summed(self.backend.linear(weight, None if ranks.rank else bias), ranks)

    def rms_norm(self, name: str, size: int | None = None) -> RMSNorm:
        weight = self.tensor(f"{name}.weight", size or self.config.hidden_size)
        return RMSNorm(norm_weight(self.config, weight), self.config.rms_norm_eps, self.backend)

    def norm_across_heads(self, name: str, num_heads: int) -> Transform:
        norm = self.rms_norm(name, num_heads * self.config.head_size)
        return across_heads(norm.normalize, num_heads, self.sharding.ranks)

    def qk_norm(self) -> QKNorm:
        names = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
        weights = torch.stack([self.tensor(name, self.config.head_size) for name in names])
        return QKNorm(norm_weight(self.config, weights), self.config.rms_norm_eps)

    def self_attention(
        self,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        is_joined: bool = False,
        qk_norm: QKNorm | None = None,
        norms: tuple[Transform, Transform] | None = None,
        sinks: torch.Tensor | None = None,
    ) -> SelfAttention:
        """`is_joined`: the checkpoint has one projection for queries, keys and values."""
        config, head_size = self.config, self.config.head_size
        q_size, kv_size = self.sharding.heads * head_size, self.sharding.kv_heads * head_size
        sizes = {
            "self_attn.q_proj": q_size,
            "self_attn.k_proj": kv_size,
            "self_attn.v_proj": kv_size,
        }
        if is_joined:
            sizes = {"self_attn.qkv_proj": q_size + kv_size + kv_size}
        qkv, bias = self._joined(config.hidden_size, sizes, qkv_bias)
        if config.rotates_partly and self.rotary is not None:
            order = torch.arange(qkv.shape[0], device=self.checkpoint.device)
            heads = order[: len(q_size + kv_size)].view(-1, head_size)
            heads.copy_(heads[:, self.rotary.element_order])
            qkv, bias = qkv[order], None if bias is None else bias[order]
        window = config.windows[self.layer_index]
        attention = Attention(
            self.layer_index,
            len(self.sharding.heads),
            len(self.sharding.kv_heads),
            head_size,
            config.attention_scale,
            self.rotary,
            qk_norm,
            window if window is not None and window < config.max_model_len else None,
            config.attention_cap,
            sinks,
            self._kv_scales(),
        )
        o_proj = self.output_projection("self_attn.o_proj", q_size, o_bias)
        return SelfAttention(self.backend.linear(qkv, bias), attention, o_proj, norms)

    def gated_mlp(self, *, bias: bool = False, is_joined: bool = False) -> GatedMLP:
        size = self.sharding.mlp(self.config.intermediate_size)
        sizes = {"mlp.gate_proj": size, "mlp.up_proj": size}
        if is_joined:
            sizes = {"mlp.gate_up_proj": size + size}
        return GatedMLP(
            self.backend.linear(*self._joined(self.config.hidden_size, sizes, bias)),
            self.output_projection("mlp.down_proj", size, bias),
            self.config.activation,
            self.backend,
        )

    def mixture(
        self, router: str, weights: ExpertWeights, *, router_bias: bool = False
    ) -> Transform:
        config, routing = self.config, self.config.routing
        assert routing is not None
        weight = self._stored_weight(f"{router}.weight", routing.num_experts, config.hidden_size)
        bias = self.tensor(f"{router}.bias", routing.num_experts) if router_bias else None
        weights = weights._replace(
            down_bias=weights.down_bias if self.sharding.adds_expert_bias else None,
            first_expert=self.sharding.experts.start,
        )
        experts = self.backend.experts(weights, routing, config.activation)
        mixture = MixtureOfExperts(self.backend.linear(weight, bias), experts)
        return summed(mixture, self.sharding.ranks)

    def stacked_experts(self, gate_up: str, down: str, size: int) -> ExpertWeights:
        held, inner = self.sharding.experts, self.sharding.expert_mlp(size)
        return ExpertWeights(
            self.weight(gate_up, held, inner + inner, self.config.hidden_size),
            self.weight(down, held, self.config.hidden_size, inner),
        )

    def experts(self, prefix: str, names: tuple[str, ...], size: int) -> ExpertWeights:
        """Each has tensors with these names for gate, up and down, unless they are stacked."""
        if self.has(f"{prefix}.gate_up_proj"):
            return self.stacked_experts(f"{prefix}.gate_up_proj", f"{prefix}.down_proj", size)
        held, hidden_size = self.sharding.experts, self.config.hidden_size

        def stack(parts: tuple[str, ...], outputs: Extent, inputs: Extent) -> Weight:
            experts = []
            for index in range(held.total):
                wanted = [f"{prefix}.{index}.{part}.weight" for part in parts]
                if index in held.ranges[0]:
                    experts.append(joined([self.weight(n, outputs, inputs) for n in wanted])[None])
                    continue
                for name in wanted:  # another rank's still counts for the fingerprint
                    self._stored_weight(name, *map(Slice, whole_shape((outputs, inputs))))
            return joined(experts)

        inner = self.sharding.expert_mlp(size)
        return ExpertWeights(
            stack(names[:2], inner, hidden_size), stack(names[2:], hidden_size, inner)
        )

    def _kv_scales(self) -> torch.Tensor | None:
        name, scales = self.full_name("self_attn"), None
        if self.has_fp8_cache:
            scales = read_kv_scales(self.checkpoint, name, self.config.num_kv_heads)
        if scales is not None:
            scales = selected(scales, (2, self.sharding.kv_heads)).contiguous()
            scales[0] *= KEY_HEADROOM
        drop_kv_scales(self.checkpoint, name)
        return scales

    def _stored_weight(self, name: str, *shape: Extent) -> Weight:
        return read_weight(self.config, self.checkpoint, self.full_name(name), *shape)

    def _joined(
        self, input_size: Extent, sizes: Mapping[str, Extent], bias: bool
    ) -> tuple[Weight, torch.Tensor | None]:
        weights = [self.weight(f"{name}.weight", size, input_size) for name, size in sizes.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in sizes.items() if bias]
        return joined(weights), torch.cat(biases) if bias else None
