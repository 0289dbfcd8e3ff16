"""Llama, and the models that share its architecture, such as SmolLM2."""

from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class LlamaConfig(ModelConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def decoder_layer(config: LlamaConfig, load: LayerLoader) -> DecoderLayer:
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=config.attention_bias, o_bias=config.attention_bias),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(bias=config.mlp_bias),
    )
