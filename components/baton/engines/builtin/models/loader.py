"""Loads the model that the engine's options name."""

import dataclasses
import logging
from pathlib import Path

import torch
from tqdm import tqdm

from baton.engines.builtin.executor.device import choose_device, choose_dtype, choose_kv_dtype
from baton.engines.builtin.executor.kv_cache import KV_LAYOUT
from baton.engines.builtin.layers.backend import Backend, backend_for
from baton.engines.builtin.layers.fp8 import FP8, has_fp8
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
    vocab_shape = (sharding.vocabulary, config.hidden_size)
    name = "model.embed_tokens.weight"
    if config.tie_word_embeddings and not checkpoint.has(name) and checkpoint.has("lm_head.weight"):
        name = "lm_head.weight"  # safetensors keeps either name of a tied pair
    embed_tokens = checkpoint.tensor(name, *vocab_shape)
    decoder_layer = FAMILIES[config.model_type].decoder_layer
    rotaries = _rotaries(config, checkpoint.device)
    choices = (quantizes, kv_dtype == FP8, sharding)
    with tqdm(rotaries, "Loading weights", unit="layer", mininterval=0.5) as progress:
        layers = [
            decoder_layer(config, LayerLoader(config, checkpoint, backend, rotary, index, *choices))
            for index, rotary in enumerate(progress)
        ]
    final_norm = norm_weight(config, checkpoint.tensor("model.norm.weight", config.hidden_size))
    tied = config.tie_word_embeddings and not checkpoint.has("lm_head.weight")
    lm_head = (
        embed_tokens if tied else read_weight(config, checkpoint, "lm_head.weight", *vocab_shape)
    )
    checkpoint.close()
    fields = config.fingerprint_fields() | ({"quantization": "fp8"} if quantizes else {})
    logits = gathered(backend.linear(lm_head), config.vocab_size, ranks)
    return Decoder(
        config=config,
        device=checkpoint.device,
        dtype=checkpoint.dtype,
        kv_dtype=kv_dtype,
        lm_head=LMHead(logits, config.logit_scale, config.logit_cap, backend),
        backend=backend,
        fingerprint=checkpoint.fingerprint(**fields, kv_layout=KV_LAYOUT),
        ranks=ranks,
        waits_for_device=ranks.waits_for_device,
        embed_tokens=Embedding(embed_tokens, sharding.vocabulary.start, ranks),
        layers=layers,
        norm=RMSNorm(final_norm, config.rms_norm_eps, backend),
    )


def _rotaries(config: ModelConfig, device: torch.device) -> list[RotaryEmbedding | None]:
    """One for each layer. Those with equal parameters share a table."""
    tables = {
        rope: RotaryEmbedding(rope, config.head_size, config.max_model_len, device)
        for rope in set(filter(None, config.ropes))
    }
    if any(rope.seq_len for rope in tables):
        logger.info(FIXED_FREQUENCIES, f"{config.max_model_len:,}")
    return [None if rope is None else tables[rope] for rope in config.ropes]
