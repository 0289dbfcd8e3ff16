"""Granite MoE: Granite with a mixture of experts in place of each MLP."""

from baton.engines.builtin.layers.moe import Routing
from baton.engines.builtin.models.config import Size
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families.granite import GraniteConfig, layer_with
from baton.engines.builtin.models.layer_loader import LayerLoader

# The router, and the experts' two tensors. transformers 5 can save them under the second names.
_NAMES = ("router.layer", "input_linear.weight", "output_linear.weight")
_NEWER_NAMES = ("router", "experts.gate_up_proj", "experts.down_proj")


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    @property
    def routing(self) -> Routing:
        return Routing(self.num_local_experts, self.num_experts_per_tok)


def decoder_layer(config: GraniteMoeConfig, load: LayerLoader) -> DecoderLayer:
    names = _NEWER_NAMES if load.has("block_sparse_moe.router.weight") else _NAMES
    router, gate_up, down = (f"block_sparse_moe.{name}" for name in names)
    mixture = load.mixture(router, load.stacked_experts(gate_up, down, config.intermediate_size))
    return layer_with(mixture, config, load)
