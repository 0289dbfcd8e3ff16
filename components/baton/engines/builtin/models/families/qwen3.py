"""Qwen3: Llama with an RMS norm on each query head and key head."""

from baton.engines.builtin.models.config import Size
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families.qwen2 import Qwen2Config
from baton.engines.builtin.models.layer_loader import LayerLoader


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


def decoder_layer(config: Qwen3Config, load: LayerLoader) -> DecoderLayer:
    bias = config.attention_bias
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=bias, o_bias=bias, qk_norm=load.qk_norm()),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(),
    )
