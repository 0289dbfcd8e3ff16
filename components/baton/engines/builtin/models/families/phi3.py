"""Phi-3 and Phi-4: Mistral with joined projections, LongRoPE and partial rotation."""

from typing import Any, ClassVar

from baton.engines.builtin.layers.rotary import RopeParameters
from baton.engines.builtin.models.config import Size, WindowedConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader


class Phi3Config(WindowedConfig, frozen=True, kw_only=True):
    rotates_partly: ClassVar[bool] = True

    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: float = 1e-5

    def read_rope(self, given: dict[str, Any] | None) -> RopeParameters:
        # The first checkpoints had two other names for LongRoPE.
        if given and given.get("rope_type", given.get("type")) in ("longrope", "su", "yarn"):
            given = given | {"rope_type": "longrope"}
        return super().read_rope(given)


def decoder_layer(config: Phi3Config, load: LayerLoader) -> DecoderLayer:
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(is_joined=True),
        load.rms_norm("post_attention_layernorm"),
        load.gated_mlp(is_joined=True),
    )
