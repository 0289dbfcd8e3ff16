"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most or all of its MLPs."""

from baton.engines.builtin.layers.linear import Transform
from baton.engines.builtin.layers.moe import Routing
from baton.engines.builtin.models.config import Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Qwen3MoeConfig(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # the name under which transformers 5 saves it
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @property
    def window_size(self) -> int | None:
        return super().window_size if self.use_sliding_window else None

    @property
    def narrowest_mlp(self) -> int:
        return min(self.intermediate_size, self.moe_intermediate_size)

    @property
    def routing(self) -> Routing:
        count = self.num_local_experts or self.num_experts
        return Routing(count, self.num_experts_per_tok, self.norm_topk_prob)


def decoder_layer(config: Qwen3MoeConfig, load: LayerLoader) -> DecoderLayer:
    bias = config.attention_bias
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=bias, o_bias=bias, qk_norm=load.qk_norm()),
        load.rms_norm("post_attention_layernorm"),
        _mlp(config, load),
    )


def _mlp(config: Qwen3MoeConfig, load: LayerLoader) -> Transform:
    index = load.layer_index
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return load.gated_mlp()
    names = ("gate_proj", "up_proj", "down_proj")
    experts = load.experts("mlp.experts", names, config.moe_intermediate_size)
    return load.mixture("mlp.gate", experts)
