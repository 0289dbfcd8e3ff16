"""A checkpoint's tensors, joined into the matrices that the decoder multiplies by."""

from dataclasses import dataclass, replace

import torch
from tqdm import tqdm

from baton.engines.builtin.layers.linear import Linear
from baton.engines.builtin.models.checkpoint import Checkpoint
from baton.engines.builtin.models.config import ModelConfig


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: torch.Tensor
    qkv: Linear
    qk_norm: torch.Tensor | None  # [2, head_dim]: for queries, for keys
    out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: torch.Tensor
    layers: list[LayerWeights]
    final_norm: torch.Tensor
    head: Linear
    fingerprint: str


def load_weights(config: ModelConfig, checkpoint: Checkpoint) -> Weights:
    vocab_shape = (config.vocab_size, config.hidden_size)
    embedding = checkpoint.tensor("model.embed_tokens.weight", *vocab_shape)
    with tqdm(range(config.layers), "Loading weights", unit="layer", mininterval=0.5) as indices:
        layers = [_load_layer(config, checkpoint, f"model.layers.{index}") for index in indices]
    final_norm = checkpoint.tensor("model.norm.weight", config.hidden_size)
    tied = config.tied_embeddings and not checkpoint.has("lm_head.weight")
    head = embedding if tied else checkpoint.tensor("lm_head.weight", *vocab_shape)
    checkpoint.close()
    # Workers may differ in how much of the context they offer.
    fingerprint = checkpoint.fingerprint(repr(replace(config, context=0)))
    return Weights(embedding, layers, final_norm, Linear(head), fingerprint)


def _load_layer(config: ModelConfig, checkpoint: Checkpoint, prefix: str) -> LayerWeights:
    def joined(part: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        sizes = {f"{prefix}.{part}.{name}_proj": size for name, size in outputs.items()}
        weights = [
            checkpoint.tensor(f"{name}.weight", size, inputs) for name, size in sizes.items()
        ]
        if not has_bias:
            return Linear(torch.cat(weights))
        biases = [checkpoint.tensor(f"{name}.bias", size) for name, size in sizes.items()]
        return Linear(torch.cat(weights), torch.cat(biases))

    def norm(name: str, size: int) -> torch.Tensor:
        return checkpoint.tensor(f"{prefix}.{name}.weight", size)

    hidden, mlp, head_dim = config.hidden_size, config.mlp_size, config.head_dim
    queries, keys = config.heads * head_dim, config.kv_heads * head_dim
    qk_norm = None
    if config.qk_norm:
        qk_norm = torch.stack([norm(f"self_attn.{side}_norm", head_dim) for side in "qk"])
    return LayerWeights(
        attention_norm=norm("input_layernorm", hidden),
        qkv=joined("self_attn", hidden, config.qkv_bias, q=queries, k=keys, v=keys),
        qk_norm=qk_norm,
        out=joined("self_attn", queries, config.out_bias, o=hidden),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=joined("mlp", hidden, config.mlp_bias, gate=mlp, up=mlp),
        down=joined("mlp", mlp, config.mlp_bias, down=hidden),
    )
