"""Gemma 3: Gemma 2 with norms on queries and keys, and another RoPE in its windowed layers."""

from baton.engines.builtin.layers.rotary import RopeParameters
from baton.engines.builtin.models.config import FULL, SLIDING, Scale, Size
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families import gemma2
from baton.engines.builtin.models.layer_loader import LayerLoader


class Gemma3Config(gemma2.Gemma2Config, frozen=True, kw_only=True):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    sliding_window_pattern: Size = 6
    final_logit_softcapping: Scale | None = None
    attn_logit_softcapping: Scale | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @property
    def attention_cap(self) -> None:
        """transformers reads the field, and does not apply it."""

    @property
    def ropes(self) -> list[RopeParameters | None]:
        given = self.rope_parameters or {}
        full = self.read_rope((given.get(FULL) or {}) | (self.rope_scaling or {}))
        local_theta = {"rope_theta": self.rope_local_base_freq}
        local = self.read_rope(local_theta | (given.get(SLIDING) or {}))
        return [local if self.slides(layer) else full for layer in range(self.num_hidden_layers)]


def decoder_layer(config: Gemma3Config, load: LayerLoader) -> DecoderLayer:
    return gemma2.decoder_layer(config, load, load.qk_norm())
