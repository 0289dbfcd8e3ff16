"""gpt-oss: experts with a clamped activation, sinks, and a window in half of the layers."""

from typing import Any

import torch

from baton.engines.builtin.layers.activation import Activation
from baton.engines.builtin.layers.moe import ExpertWeights, Routing
from baton.engines.builtin.layers.rotary import RopeParameters
from baton.engines.builtin.models.config import Scale, Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader
from baton.engines.builtin.models.mxfp4 import read_mxfp4
from baton.engines.builtin.models.slices import Extent

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    sliding_window: int | None = 128
    attention_bias: bool = True
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Scale = 7.0

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def read_rope(self, given: dict[str, Any] | None) -> RopeParameters:
        return super().read_rope(given or _DEFAULT_ROPE)

    @property
    def activation(self) -> Activation:
        return Activation(self.swiglu_alpha, offset=1.0, limit=self.swiglu_limit)

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok)


def decoder_layer(config: GptOssConfig, load: LayerLoader) -> DecoderLayer:
    bias, sinks = config.attention_bias, load.tensor("self_attn.sinks", load.sharding.heads)
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=bias, o_bias=bias, sinks=sinks),
        load.rms_norm("post_attention_layernorm"),
        load.mixture("mlp.router", _experts(config, load), router_bias=True),
    )


def _experts(config: GptOssConfig, load: LayerLoader) -> ExpertWeights:
    count, hidden = load.sharding.experts, config.hidden_size
    size = load.sharding.expert_mlp(config.intermediate_size)

    def weight_and_bias(
        name: str, outputs: Extent, inputs: Extent
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if load.has(f"{name}_blocks"):
            weight = read_mxfp4(load.checkpoint, load.full_name(name), count, outputs, inputs)
        else:
            weight = load.tensor(name, count, inputs, outputs).mT.contiguous()
        return weight, load.tensor(f"{name}_bias", count, outputs)

    gate_up, gate_up_bias = (
        torch.cat((alternating[:, ::2], alternating[:, 1::2]), dim=1)
        for alternating in weight_and_bias("mlp.experts.gate_up_proj", size * 2, hidden)
    )
    down, down_bias = weight_and_bias("mlp.experts.down_proj", hidden, size)
    return ExpertWeights(load.as_served(gate_up), load.as_served(down), gate_up_bias, down_bias)
