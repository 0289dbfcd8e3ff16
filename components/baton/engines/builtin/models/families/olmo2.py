"""OLMo 2: a norm after each half and none before it, and norms across all heads."""

from baton.engines.builtin.layers.norm import add_only
from baton.engines.builtin.models.config import ModelConfig, Size
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Olmo2Config(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Size = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False


def decoder_layer(config: Olmo2Config, load: LayerLoader) -> DecoderLayer:
    q_norm = load.norm_across_heads("self_attn.q_norm", config.num_attention_heads)
    k_norm = load.norm_across_heads("self_attn.k_norm", config.num_kv_heads)
    bias, norms = config.attention_bias, (q_norm, k_norm)
    return DecoderLayer(
        add_only,
        load.self_attention(qkv_bias=bias, o_bias=bias, norms=norms),
        add_only,
        load.gated_mlp(),
        after_attention=load.rms_norm("post_attention_layernorm").normalize,
        after_mlp=load.rms_norm("post_feedforward_layernorm").normalize,
    )
