"""Mistral: Llama without biases, and with a sliding window in every layer."""

from baton.engines.builtin.models.config import Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: int | None = 4096


def decoder_layer(config: MistralConfig, load: LayerLoader) -> DecoderLayer:
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(),
    )
