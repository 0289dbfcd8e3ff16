"""Loads the model that the engine's options name."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from baton.engines.builtin.executor.device import choose_device, choose_dtype, choose_kv_dtype
from baton.engines.builtin.executor.kv_cache import KV_LAYOUT
from baton.engines.builtin.layers.backend import Backend, backend_for
from baton.engines.builtin.layers.fp8 import FP8, Weight, has_fp8
from baton.engines.builtin.layers.lm_head import LMHead
from baton.engines.builtin.layers.norm import RMSNorm
from baton.engines.builtin.layers.rotary import FIXED_FREQUENCIES, RotaryEmbedding
from baton.engines.builtin.layers.sharded import Embedding, gathered
from baton.engines.builtin.models.checkpoint import (
    Checkpoint,
    DummyCheckpoint,
    FolderCheckpoint,
    Part,
)
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.decoder import Decoder
from baton.engines.builtin.models.fp8_tensors import read_weight
from baton.engines.builtin.models.layer_loader import LayerLoader, norm_weight
from baton.engines.builtin.models.model import Model
from baton.engines.builtin.models.registry import FAMILIES, read_config
from baton.engines.builtin.models.sharding import Sharding
from baton.engines.builtin.models.unsupported import refusing
from baton.engines.builtin.options import BuiltinOptions
from baton.engines.builtin.ranks.group import ALONE, RankGroup
from baton.pretrained.tokenizer import with_tokenizer_json
from baton.runtime.hub import model_folder

logger = logging.getLogger(__name__)

EMBEDDINGS, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"


def model_files(options: BuiltinOptions) -> Path:
    return model_folder(options.model, options.revision, weights=False)


def model_config(options: BuiltinOptions) -> ModelConfig:
    choices = (options.max_seq_len, options.model_impl, options.quantization)
    sizes = (options.tensor_parallel_size, options.expert_parallel_size)
    return read_config(model_files(options), options.model, *choices, *sizes)


def tokenizer_files(options: BuiltinOptions) -> Path:
    if options.tokenizer is None:
        return with_tokenizer_json(model_files(options))
    return with_tokenizer_json(model_folder(options.tokenizer, weights=False))


def open_checkpoint(
    options: BuiltinOptions, device: torch.device, dtype: torch.dtype, part: Part
) -> Checkpoint:
    if options.load_format == "dummy":
        return DummyCheckpoint(device, dtype)
    return FolderCheckpoint(model_folder(options.model, options.revision), device, dtype, part)


def load_model(
    options: BuiltinOptions, backend: Backend | None = None, ranks: RankGroup = ALONE
) -> Model:
    """One rank's share of it. `ranks` must have the size that the options name."""
    assert ranks.size == options.tensor_parallel_size
    device = choose_device(options.device)
    backend = backend or backend_for(device, exact=options.numerics != "fast")
    # The config comes first, so that a model is refused before its weights are downloaded.
    config = model_config(options)
    dtype = choose_dtype(options.dtype, config.checkpoint_dtype, device)
    kv_dtype = choose_kv_dtype(options.kv_cache_dtype, dtype, device)
    if config.is_native:
        part: Part = "whole" if config.vision_type is None else "language"
        checkpoint = open_checkpoint(options, device, dtype, part)
        quantizes = _quantizes(config, options, device)
        sharding = Sharding(config, ranks, options.expert_parallel_size)
        if sharding.cuts_experts_badly and ranks.rank == 0:
            logger.warning(
                "The experts' blocks of FP8 scales do not divide among these ranks, which costs "
                "memory and speed; --expert-parallel-size %d keeps each expert whole",
                ranks.size,
            )
        return _load_decoder(sharding, checkpoint, backend, quantizes, kv_dtype)
    from baton.engines.builtin.models.fallback.loader import load_fallback  # imports transformers

    is_dummy = options.load_format == "dummy"
    folder = model_folder(options.model, options.revision, weights=not is_dummy)
    with refusing(options.model):
        model = load_fallback(config, folder, is_dummy, device, dtype, backend)
    return dataclasses.replace(model, kv_dtype=kv_dtype)


def _quantizes(config: ModelConfig, options: BuiltinOptions, device: torch.device) -> bool:
    """What an FP8 checkpoint has left unquantized stays so."""
    is_fp8 = config.has_fp8_weights or options.quantization == "fp8"
    if is_fp8 and not (device.type == "cuda" and has_fp8(device)):
        logger.info("%s has no FP8 products, so the FP8 weights are expanded as they load", device)
    return is_fp8 and (options.load_format == "dummy" or not config.has_fp8_weights)


def _load_decoder(
    sharding: Sharding,
    checkpoint: Checkpoint,
    backend: Backend,
    quantizes: bool,
    kv_dtype: torch.dtype,
) -> Decoder:
    config, ranks = sharding.config, sharding.ranks
    is_tied = _is_tied(config, checkpoint)
    rotaries = layer_rotaries(config, checkpoint.device)
    with tqdm(rotaries, "Loading weights", unit="layer", mininterval=0.5) as progress:
        parts = decoder_parts(sharding, checkpoint, backend, quantizes, kv_dtype, progress)
        embed_tokens, *layers, norm, lm_head = parts
    checkpoint.close()
    return Decoder(
        config=config,
        device=checkpoint.device,
        dtype=checkpoint.dtype,
        kv_dtype=kv_dtype,
        lm_head=lm_head,
        backend=backend,
        fingerprint=decoder_fingerprint(config, checkpoint, quantizes),
        is_tied=is_tied,
        ranks=ranks,
        waits_for_device=ranks.waits_for_device,
        embed_tokens=embed_tokens,
        layers=layers,
        norm=norm,
    )


def decoder_parts(
    sharding: Sharding,
    checkpoint: Checkpoint,
    backend: Backend,
    quantizes: bool,
    kv_dtype: torch.dtype,
    rotaries: Iterable[RotaryEmbedding | None],
) -> Iterator[Any]:
    """The embeddings, each layer, the last norm and the output layer, each read in its turn."""
    config, ranks = sharding.config, sharding.ranks
    vocab_shape = (sharding.vocabulary, config.hidden_size)
    name, is_tied = EMBEDDINGS, _is_tied(config, checkpoint)
    if is_tied and checkpoint.has(OUTPUT_LAYER):
        name = OUTPUT_LAYER  # safetensors keeps either name of a tied pair
    embed_tokens = checkpoint.tensor(name, *vocab_shape)
    yield Embedding(embed_tokens, sharding.vocabulary.start, ranks)
    head: Weight | None = embed_tokens if is_tied else None
    del embed_tokens  # an update has little room on the device
    decoder_layer = FAMILIES[config.model_type].decoder_layer
    choices = (quantizes, kv_dtype == FP8, sharding)
    for index, rotary in enumerate(rotaries):
        yield decoder_layer(
            config, LayerLoader(config, checkpoint, backend, rotary, index, *choices)
        )
    final_norm = norm_weight(config, checkpoint.tensor("model.norm.weight", config.hidden_size))
    yield RMSNorm(final_norm, config.rms_norm_eps, backend)
    if head is None:
        head = read_weight(config, checkpoint, OUTPUT_LAYER, *vocab_shape)
    logits = gathered(backend.linear(head), config.vocab_size, ranks)
    yield LMHead(logits, config.logit_scale, config.logit_cap, backend)


def decoder_fingerprint(config: ModelConfig, checkpoint: Checkpoint, quantizes: bool) -> str:
    fields = config.fingerprint_fields() | ({"quantization": "fp8"} if quantizes else {})
    return checkpoint.fingerprint(**fields, kv_layout=KV_LAYOUT)


def _is_tied(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """A checkpoint that has both tensors overrules its config."""
    return config.tie_word_embeddings and not all(map(checkpoint.has, (EMBEDDINGS, OUTPUT_LAYER)))


def layer_rotaries(config: ModelConfig, device: torch.device) -> list[RotaryEmbedding | None]:
    """One for each layer. Those with equal parameters share a table."""
    tables = {
        rope: RotaryEmbedding(rope, config.head_size, config.max_model_len, device)
        for rope in set(filter(None, config.ropes))
    }
    if any(rope.seq_len for rope in tables):
        logger.info(FIXED_FREQUENCIES, f"{config.max_model_len:,}")
    return [None if rope is None else tables[rope] for rope in config.ropes]
