"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from baton.engines.builtin.layers.moe import Routing
from baton.engines.builtin.models.config import Size
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families.mistral import MistralConfig
from baton.engines.builtin.models.layer_loader import LayerLoader


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok)


def decoder_layer(config: MixtralConfig, load: LayerLoader) -> DecoderLayer:
    block = "mlp" if load.has("mlp.gate.weight") else "block_sparse_moe"
    experts = load.experts(f"{block}.experts", ("w1", "w3", "w2"), config.intermediate_size)
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(),
        load.rms_norm("post_attention_layernorm"),
        load.mixture(f"{block}.gate", experts),
    )
