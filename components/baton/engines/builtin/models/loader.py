"""Loads the model that the engine's options name."""

from pathlib import Path

import torch
from tqdm import tqdm

from baton.engines.builtin.executor.device import choose_device, choose_dtype
from baton.engines.builtin.executor.kv_cache import KV_LAYOUT
from baton.engines.builtin.layers.backend import Backend, backend_for
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.layers.rotary import RotaryEmbedding
from baton.engines.builtin.models.checkpoint import (
    Checkpoint,
    DummyCheckpoint,
    Part,
    SafetensorsCheckpoint,
)
from baton.engines.builtin.models.decoder import Decoder
from baton.engines.builtin.models.layer_loader import LayerLoader
from baton.engines.builtin.models.registry import FAMILIES, read_config
from baton.engines.builtin.options import BuiltinOptions
from baton.runtime.hub import model_folder


def model_files(options: BuiltinOptions) -> Path:
    return model_folder(options.model, options.revision, weights=False)


def tokenizer_files(options: BuiltinOptions) -> Path:
    if options.tokenizer is None:
        return model_files(options)
    return model_folder(options.tokenizer, weights=False)


def open_checkpoint(
    options: BuiltinOptions, device: torch.device, dtype: torch.dtype, part: Part
) -> Checkpoint:
    if options.load_format == "dummy":
        return DummyCheckpoint(device, dtype)
    return SafetensorsCheckpoint(model_folder(options.model, options.revision), device, dtype, part)


def load_model(options: BuiltinOptions, backend: Backend | None = None) -> Decoder:
    device = choose_device(options.device)
    backend = backend or backend_for(device, exact=options.numerics != "fast")
    # The config comes first, so that a model is refused before its weights are downloaded.
    config = read_config(model_files(options), options.model, options.max_seq_len)
    dtype = choose_dtype(options.dtype, config.checkpoint_dtype, device)
    checkpoint = open_checkpoint(
        options, device, dtype, "language" if config.has_tower else "whole"
    )

    vocab_shape = (config.vocab_size, config.hidden_size)
    embed_tokens = checkpoint.tensor("model.embed_tokens.weight", *vocab_shape)
    rotary = RotaryEmbedding(config.rope, config.head_size, config.max_model_len, device)
    decoder_layer = FAMILIES[config.model_type].decoder_layer
    indices = range(config.num_hidden_layers)
    with tqdm(indices, "Loading weights", unit="layer", mininterval=0.5) as progress:
        layers = [
            decoder_layer(config, LayerLoader(config, checkpoint, backend, rotary, index))
            for index in progress
        ]
    norm_weight = checkpoint.tensor("model.norm.weight", config.hidden_size)
    tied = config.tie_word_embeddings and not checkpoint.has("lm_head.weight")
    lm_head = embed_tokens if tied else checkpoint.tensor("lm_head.weight", *vocab_shape)
    checkpoint.close()
    return Decoder(
        config,
        embed_tokens,
        layers,
        RMSNorm(norm_weight, config.rms_norm_eps, backend),
        backend.linear(lm_head),
        backend,
        checkpoint.fingerprint(**config.fingerprint_fields(), kv_layout=KV_LAYOUT),
    )
