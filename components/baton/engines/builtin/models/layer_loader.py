"""Builds the parts of one decoder layer from the tensors that Hugging Face checkpoints hold."""

from dataclasses import dataclass

import torch

from baton.engines.builtin.layers.attention import Attention, QKNorm, SelfAttention
from baton.engines.builtin.layers.backend import Backend
from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.layers.mlp import GatedMLP
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.layers.rotary import RotaryEmbedding
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.config import ModelConfig


@dataclass(frozen=True)
class LayerLoader:
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    rotary: RotaryEmbedding
    layer_index: int

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.tensor(f"model.layers.{self.layer_index}.{name}", *shape)

    def linear(self, input_size: int, output_sizes: dict[str, int], bias: bool) -> Linear:
        """The named projections of one input, joined into one product."""
        sizes = output_sizes.items()
        weight = torch.cat(
            [self.tensor(f"{name}.weight", size, input_size) for name, size in sizes]
        )
        if not bias:
            return self.backend.linear(weight)
        return self.backend.linear(
            weight, torch.cat([self.tensor(f"{name}.bias", size) for name, size in sizes])
        )

    def rms_norm(self, name: str) -> RMSNorm:
        weight = self.tensor(f"{name}.weight", self.config.hidden_size)
        return RMSNorm(weight, self.config.rms_norm_eps, self.backend)

    def qk_norm(self) -> QKNorm:
        names = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
        weights = torch.stack([self.tensor(name, self.config.head_size) for name in names])
        return QKNorm(weights, self.config.rms_norm_eps)

    def self_attention(
        self, *, qkv_bias: bool = False, o_bias: bool = False, qk_norm: QKNorm | None = None
    ) -> SelfAttention:
        config, head_size = self.config, self.config.head_size
        q_size, kv_size = config.num_attention_heads * head_size, config.num_kv_heads * head_size
        sizes = {
            "self_attn.q_proj": q_size,
            "self_attn.k_proj": kv_size,
            "self_attn.v_proj": kv_size,
        }
        attention = Attention(
            self.layer_index,
            config.num_attention_heads,
            config.num_kv_heads,
            head_size,
            head_size**-0.5,
            self.rotary,
            qk_norm,
        )
        return SelfAttention(
            self.linear(config.hidden_size, sizes, qkv_bias),
            attention,
            self.linear(q_size, {"self_attn.o_proj": config.hidden_size}, o_bias),
        )

    def gated_mlp(self, *, bias: bool = False) -> GatedMLP:
        hidden_size, size = self.config.hidden_size, self.config.intermediate_size
        return GatedMLP(
            self.linear(hidden_size, {"mlp.gate_proj": size, "mlp.up_proj": size}, bias),
            self.linear(size, {"mlp.down_proj": hidden_size}, bias),
            self.backend,
        )
