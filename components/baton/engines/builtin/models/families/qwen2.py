"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from baton.engines.builtin.models.config import Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Qwen2Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the layers before this one have no window

    @property
    def window_size(self) -> int | None:
        return super().window_size if self.use_sliding_window else None

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


def decoder_layer(config: Qwen2Config, load: LayerLoader) -> DecoderLayer:
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=True),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(),
    )
