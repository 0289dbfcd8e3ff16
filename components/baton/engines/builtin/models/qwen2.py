"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from baton.engines.builtin.models.config import ModelConfig, Size
from baton.engines.builtin.models.decoder import DecoderLayer, PreNormLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Qwen2Config(ModelConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the layers before this one have no window
    layer_types: list[str] | None = None

    @property
    def active_sliding_window(self) -> int | None:
        if self.layer_types is None:
            slides = self.max_window_layers < self.num_hidden_layers
        else:
            slides = "sliding_attention" in self.layer_types
        return self.sliding_window if self.use_sliding_window and slides else None


def decoder_layer(config: Qwen2Config, load: LayerLoader) -> DecoderLayer:
    return PreNormLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=True),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(),
    )
