"""Granite: Llama with factors on its embeddings, scores, updates and logits."""

from functools import partial

import torch

from baton.engines.builtin.layers.linear import Transform
from baton.engines.builtin.models.config import Scale
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families.llama import LlamaConfig
from baton.engines.builtin.models.layer_loader import LayerLoader


class GraniteConfig(LlamaConfig, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: Scale = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Scale = 1.0

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    @property
    def residual_scale(self) -> float:
        return self.residual_multiplier

    @property
    def logit_scale(self) -> float:
        return 1 / self.logits_scaling


def decoder_layer(config: GraniteConfig, load: LayerLoader) -> DecoderLayer:
    return layer_with(load.gated_mlp(bias=config.mlp_bias), config, load)


def layer_with(mlp: Transform, config: GraniteConfig, load: LayerLoader) -> DecoderLayer:
    scale = partial(torch.mul, other=config.residual_scale)
    return DecoderLayer(
        load.rms_norm("input_layernorm"),
        load.self_attention(qkv_bias=config.attention_bias, o_bias=config.attention_bias),
        load.rms_norm("post_attention_layernorm"),
        mlp,
        after_attention=scale,
        after_mlp=scale,
    )
