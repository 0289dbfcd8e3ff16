"""SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a window."""

from baton.engines.builtin.layers.rotary import RopeParameters
from baton.engines.builtin.models.config import Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class SmolLM3Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, a 1 stands for a layer with RoPE
    no_rope_layer_interval: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"`no_rope_layers` needs an entry for {self.num_hidden_layers} layers")

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[layer])

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.rotates(layer)

    @property
    def ropes(self) -> list[RopeParameters | None]:
        return [rope if self.rotates(layer) else None for layer, rope in enumerate(super().ropes)]


def decoder_layer(config: SmolLM3Config, load: LayerLoader) -> DecoderLayer:
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=config.attention_bias, o_bias=config.attention_bias),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(bias=config.mlp_bias),
    )
