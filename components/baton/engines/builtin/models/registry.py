"""The model families, and the reading of a config.json. What cannot run exactly is refused here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.contract import StartError
from baton.engines.builtin.layers.rotary import ROPE_TYPES
from baton.engines.builtin.models import llama, mistral, qwen2, qwen3
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.layer_loader import LayerLoader
from baton.errors import BatonError
from baton.runtime.hub import read_model_json


class Family(NamedTuple):
    architecture: str
    config_class: type[ModelConfig]
    decoder_layer: Callable[[Any, LayerLoader], DecoderLayer]


# By the `model_type` in config.json.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.LlamaConfig, llama.decoder_layer),
    "mistral": Family("MistralForCausalLM", mistral.MistralConfig, mistral.decoder_layer),
    "qwen2": Family("Qwen2ForCausalLM", qwen2.Qwen2Config, qwen2.decoder_layer),
    "qwen3": Family("Qwen3ForCausalLM", qwen3.Qwen3Config, qwen3.decoder_layer),
}
VISION_TYPE, VISION_ARCHITECTURE = "idefics3", "Idefics3ForConditionalGeneration"


def read_config(folder: Path, name: str, max_seq_len: int | None = None) -> ModelConfig:
    """`name` is the model as the user gave it, and `max_seq_len` shortens the context."""
    path = folder / "config.json"
    try:
        raw = read_model_json(path)
    except BatonError as error:
        raise StartError(str(error)) from None
    if problem := _unsupported_checkpoint(raw):
        raise _refusal(name, problem)
    has_tower = raw["model_type"] == VISION_TYPE
    extras = {
        "checkpoint_dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "max_seq_len": max_seq_len,
        "has_tower": has_tower,
    }
    try:
        fields = _language_fields(raw) if has_tower else raw
        family = FAMILIES.get(str(fields["model_type"]))
        if family is None:
            raise _refusal(name, f"its language model is of the type {fields['model_type']}")
        config = msgspec.convert(fields | extras, family.config_class, strict=False)
        problem = _unsupported_layers(config)
    except msgspec.ValidationError as error:
        raise StartError(f"{path} is not valid: {error}") from None
    if problem:
        raise _refusal(name, problem)
    return config


def _refusal(name: str, problem: str) -> StartError:
    return StartError(f"the built-in engine cannot run {name}: {problem}")


def _language_fields(raw: dict[str, Any]) -> dict[str, Any]:
    text_config = msgspec.convert(raw.get("text_config") or {}, dict[str, Any])
    tied = raw.get("tie_word_embeddings", False)
    return {"model_type": "llama"} | text_config | {"tie_word_embeddings": tied}


def _unsupported_checkpoint(raw: dict[str, Any]) -> str | None:
    known = {model_type: family.architecture for model_type, family in FAMILIES.items()}
    known[VISION_TYPE] = VISION_ARCHITECTURE
    expected = known.get(str(raw.get("model_type")))
    architecture = (raw.get("architectures") or [expected or raw.get("model_type")])[0]
    if expected is None or architecture != expected:
        return (
            f"its architecture is {architecture} (model_type {raw.get('model_type')}), and the "
            f"engine runs {', '.join(known.values())}"
        )
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        return f"its weights are quantized ({method or quantization}); use an unquantized copy"
    return None


def _unsupported_layers(config: ModelConfig) -> str | None:
    max_len, rope, window = config.max_model_len, config.rope, config.active_sliding_window
    if max_len > config.max_position_embeddings:
        return f"--max-seq-len is {max_len}, but its context is {config.max_position_embeddings}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}, not silu"
    if rope.rope_type not in ROPE_TYPES:
        return f"its RoPE scaling is {rope.rope_type}, not one of {', '.join(ROPE_TYPES)}"
    if rope.partial_rotary_factor != 1:
        return f"its partial_rotary_factor is {rope.partial_rotary_factor}, not 1"
    if window is not None and window < max_len:
        return (
            f"its sliding window of {window} tokens is shorter than the context of {max_len}; "
            f"pass --max-seq-len {window}"
        )
    return None
