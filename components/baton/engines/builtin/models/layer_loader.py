"""Builds the parts of one decoder layer from the tensors that Hugging Face checkpoints hold."""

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
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.fp8_tensors import drop_kv_scales, read_kv_scales, read_weight


def norm_weight(config: ModelConfig, stored: torch.Tensor) -> torch.Tensor:
    """16 bits would lose most of a small weight to the offset."""
    return stored.float() + config.norm_offset if config.norm_offset else stored


@dataclass(frozen=True)
class LayerLoader:
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    rotary: RotaryEmbedding | None
    layer_index: int
    quantizes: bool  # the weights of every product but the router's
    has_fp8_cache: bool

    def full_name(self, name: str) -> str:
        return f"model.layers.{self.layer_index}.{name}"

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self.full_name(name))

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.tensor(self.full_name(name), *shape)

    def weight(self, name: str, *shape: int) -> Weight:
        return self.as_served(self._stored_weight(name, *shape))

    def as_served(self, weight: Weight) -> Weight:
        return quantized(weight) if self.quantizes else weight

    def linear(self, input_size: int, output_sizes: dict[str, int], bias: bool) -> Linear:
        """The named projections of one input, joined into one product."""
        return self.backend.linear(*self._joined(input_size, output_sizes, bias))

    def rms_norm(self, name: str, size: int | None = None) -> RMSNorm:
        weight = self.tensor(f"{name}.weight", size or self.config.hidden_size)
        return RMSNorm(norm_weight(self.config, weight), self.config.rms_norm_eps, self.backend)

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
        q_size, kv_size = config.num_attention_heads * head_size, config.num_kv_heads * head_size
        sizes = {
            "self_attn.q_proj": q_size,
            "self_attn.k_proj": kv_size,
            "self_attn.v_proj": kv_size,
        }
        if is_joined:
            sizes = {"self_attn.qkv_proj": sum(sizes.values())}
        qkv, bias = self._joined(config.hidden_size, sizes, qkv_bias)
        if config.rotates_partly and self.rotary is not None:
            order = torch.arange(qkv.shape[0], device=self.checkpoint.device)
            heads = order[: q_size + kv_size].view(-1, head_size)
            heads.copy_(heads[:, self.rotary.element_order])
            qkv, bias = qkv[order], None if bias is None else bias[order]
        window = config.windows[self.layer_index]
        attention = Attention(
            self.layer_index,
            config.num_attention_heads,
            config.num_kv_heads,
            head_size,
            config.attention_scale,
            self.rotary,
            qk_norm,
            window if window is not None and window < config.max_model_len else None,
            config.attention_cap,
            sinks,
            self._kv_scales(),
        )
        o_proj = self.linear(q_size, {"self_attn.o_proj": config.hidden_size}, o_bias)
        return SelfAttention(self.backend.linear(qkv, bias), attention, o_proj, norms)

    def gated_mlp(self, *, bias: bool = False, is_joined: bool = False) -> GatedMLP:
        hidden_size, size = self.config.hidden_size, self.config.intermediate_size
        sizes = {"mlp.gate_proj": size, "mlp.up_proj": size}
        return GatedMLP(
            self.linear(hidden_size, {"mlp.gate_up_proj": 2 * size} if is_joined else sizes, bias),
            self.linear(size, {"mlp.down_proj": hidden_size}, bias),
            self.config.activation,
            self.backend,
        )

    def mixture(
        self, router: str, weights: ExpertWeights, *, router_bias: bool = False
    ) -> MixtureOfExperts:
        config, routing = self.config, self.config.routing
        assert routing is not None
        weight = self._stored_weight(f"{router}.weight", routing.num_experts, config.hidden_size)
        bias = self.tensor(f"{router}.bias", routing.num_experts) if router_bias else None
        return MixtureOfExperts(
            self.backend.linear(weight, bias),
            self.backend.experts(weights, routing, config.activation),
        )

    def stacked_experts(self, gate_up: str, down: str, count: int, size: int) -> ExpertWeights:
        hidden_size = self.config.hidden_size
        return ExpertWeights(
            self.weight(gate_up, count, 2 * size, hidden_size),
            self.weight(down, count, hidden_size, size),
        )

    def experts(self, prefix: str, names: tuple[str, ...], count: int, size: int) -> ExpertWeights:
        """Each has tensors with these names for gate, up and down, unless they are stacked."""
        if self.has(f"{prefix}.gate_up_proj"):
            return self.stacked_experts(
                f"{prefix}.gate_up_proj", f"{prefix}.down_proj", count, size
            )

        def stack(parts: tuple[str, ...], outputs: int, inputs: int) -> Weight:
            def expert(index: int) -> Weight:
                wanted = (f"{prefix}.{index}.{part}.weight" for part in parts)
                return joined([self.weight(name, outputs, inputs) for name in wanted])

            return joined([expert(index)[None] for index in range(count)])

        hidden_size = self.config.hidden_size
        return ExpertWeights(
            stack(names[:2], size, hidden_size), stack(names[2:], hidden_size, size)
        )

    def _kv_scales(self) -> torch.Tensor | None:
        name, scales = self.full_name("self_attn"), None
        if self.has_fp8_cache:
            scales = read_kv_scales(self.checkpoint, name, self.config.num_kv_heads)
        if scales is not None:
            scales[0] *= KEY_HEADROOM
        drop_kv_scales(self.checkpoint, name)
        return scales

    def _stored_weight(self, name: str, *shape: int) -> Weight:
        return read_weight(self.config, self.checkpoint, self.full_name(name), *shape)

    def _joined(
        self, input_size: int, sizes: dict[str, int], bias: bool
    ) -> tuple[Weight, torch.Tensor | None]:
        weights = [self.weight(f"{name}.weight", size, input_size) for name, size in sizes.items()]
        biases = [self.tensor(f"{name}.bias", size) for name, size in sizes.items() if bias]
        return joined(weights), torch.cat(biases) if bias else None
