"""Gemma 2: a norm before and after each half, soft caps, and a window in every other layer."""

from typing import ClassVar

from baton.engines.builtin.layers.attention import QKNorm
from baton.engines.builtin.models.config import Scale, Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Gemma2Config(WindowedConfig, frozen=True, kw_only=True):
    norm_offset: ClassVar[float] = 1

    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    sliding_window: int | None = 4096
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Scale = 256
    attn_logit_softcapping: Scale | None = 50.0
    final_logit_softcapping: Scale | None = 30.0
    use_bidirectional_attention: bool | None = False

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    @property
    def activation_name(self) -> str:
        return self.hidden_activation

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5)

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    @property
    def attention_cap(self) -> float | None:
        return self.attn_logit_softcapping

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping

    def unsupported_layers(self) -> str | None:
        if self.use_bidirectional_attention:
            return "its attention is bidirectional"
        return super().unsupported_layers()


def decoder_layer(
    config: Gemma2Config, load: LayerLoader, qk_norm: QKNorm | None = None
) -> DecoderLayer:
    bias = config.attention_bias
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=bias, o_bias=bias, qk_norm=qk_norm),
        load.rms_norm("pre_feedforward_layernorm"),
        load.gated_mlp(),
        after_attention=load.rms_norm("post_attention_layernorm").normalize,
        after_mlp=load.rms_norm("post_feedforward_layernorm").normalize,
    )
