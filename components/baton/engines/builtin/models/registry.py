"""The native families, and the reading of a config.json. What cannot run is refused here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.contract import StartError
from baton.engines.builtin.models.config import ModelConfig
from baton.engines.builtin.models.decoder import DecoderLayer
from baton.engines.builtin.models.families import (
    gemma2,
    gemma3,
    gpt_oss,
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from baton.engines.builtin.models.layer_loader import LayerLoader
from baton.engines.builtin.models.quantization import refuse_scheme, weight_format
from baton.engines.builtin.models.sharding import require_fit
from baton.engines.builtin.models.unsupported import UnsupportedModelError, refusing
from baton.errors import BatonError
from baton.runtime.hub import read_model_json
from baton.runtime.model_formats import checkpoint_dtype


class Family(NamedTuple):
    architecture: str
    config_class: type[ModelConfig]
    decoder_layer: Callable[[Any, LayerLoader], DecoderLayer]


class VisionModel(NamedTuple):
    architecture: str
    language_type: str  # unless its `text_config` names another
    is_tied: bool  # unless its config says otherwise


# By the `model_type` in config.json.
FAMILIES = {
    "gemma2": Family("Gemma2ForCausalLM", gemma2.Gemma2Config, gemma2.decoder_layer),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.Gemma3Config, gemma3.decoder_layer),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.GptOssConfig, gpt_oss.decoder_layer),
    "granite": Family("GraniteForCausalLM", granite.GraniteConfig, granite.decoder_layer),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", granite_moe.GraniteMoeConfig, granite_moe.decoder_layer
    ),
    "llama": Family("LlamaForCausalLM", llama.LlamaConfig, llama.decoder_layer),
    "mistral": Family("MistralForCausalLM", mistral.MistralConfig, mistral.decoder_layer),
    "mixtral": Family("MixtralForCausalLM", mixtral.MixtralConfig, mixtral.decoder_layer),
    "olmo2": Family("Olmo2ForCausalLM", olmo2.Olmo2Config, olmo2.decoder_layer),
    "phi3": Family("Phi3ForCausalLM", phi3.Phi3Config, phi3.decoder_layer),
    "qwen2": Family("Qwen2ForCausalLM", qwen2.Qwen2Config, qwen2.decoder_layer),
    "qwen3": Family("Qwen3ForCausalLM", qwen3.Qwen3Config, qwen3.decoder_layer),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe.Qwen3MoeConfig, qwen3_moe.decoder_layer),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.SmolLM3Config, smollm3.decoder_layer),
}
# All of these serve text, and the first serves images too.
VISION_TYPE, VISION_ARCHITECTURE = "idefics3", "Idefics3ForConditionalGeneration"
_VISION_MODELS = {
    VISION_TYPE: VisionModel(VISION_ARCHITECTURE, "llama", is_tied=False),
    "gemma3": VisionModel("Gemma3ForConditionalGeneration", "gemma3_text", is_tied=True),
}


def read_config(
    folder: Path,
    name: str,
    max_seq_len: int | None = None,
    model_impl: str = "auto",
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    expert_parallel_size: int = 1,
) -> ModelConfig:
    """`name` is the model as the user gave it, and `max_seq_len` sets the context."""
    path = folder / "config.json"
    try:
        raw = read_model_json(path)
        with refusing(name):
            config = _choose_config(folder, raw, max_seq_len, model_impl)
            if not config.is_native and (scheme := config.weight_format or quantization):
                raise UnsupportedModelError(
                    f"it runs on its code in transformers, which takes no weights in {scheme}; "
                    "serve an unquantized copy, without --quantization"
                )
            if config.max_model_len > config.longest_context:
                raise UnsupportedModelError(
                    f"--max-seq-len is {max_seq_len}, but its context is {config.longest_context}"
                )
            require_fit(config, tensor_parallel_size, expert_parallel_size)
    except BatonError as error:
        raise StartError(str(error)) from None
    except msgspec.ValidationError as error:
        raise StartError(f"{path} is not valid: {error}") from None
    return config


def require_vision_tower(config: ModelConfig, name: str) -> None:
    if config.vision_type != VISION_TYPE:
        raise StartError(
            f"{name} has no vision tower that the built-in engine can run (it runs "
            f"{VISION_ARCHITECTURE}); leave --modality multimodal out"
        )


def _choose_config(
    folder: Path, raw: dict[str, Any], max_seq_len: int | None, model_impl: str
) -> ModelConfig:
    model_type = str(raw.get("model_type"))
    known = FAMILIES.get(model_type) or _VISION_MODELS.get(model_type)
    problem: str | None = f"the engine has no layers of its own for {model_type}"
    if model_impl == "transformers":
        known, problem = None, "--model-impl asks for it"
    stored_as = weight_format(folder, raw)
    if stored_as == "mxfp4" and known is not FAMILIES["gpt_oss"]:
        refuse_scheme(stored_as)
    architectures = msgspec.convert(raw.get("architectures") or [], list[str])
    extras = {
        "checkpoint_dtype": checkpoint_dtype(raw),
        "weight_format": stored_as,
        "max_seq_len": max_seq_len,
        "vision_type": model_type if isinstance(known, VisionModel) else None,
    }
    if known is not None and all(
        name.lower() == known.architecture.lower() for name in architectures[:1]
    ):
        fields = _language_fields(raw, known) if isinstance(known, VisionModel) else raw
        config = _native_config(fields | extras)
        if (problem := config.unsupported_layers()) is None:
            return config
        if isinstance(known, VisionModel):
            raise UnsupportedModelError(problem)
    from baton.engines.builtin.models.fallback.config import read_fallback_config  # takes seconds

    return read_fallback_config(folder, raw, extras | {"reason": problem})


def _native_config(fields: dict[str, Any]) -> ModelConfig:
    if (family := FAMILIES.get(str(fields["model_type"]))) is None:
        raise UnsupportedModelError(f"its language model is of the type {fields['model_type']}")
    config = msgspec.convert(fields, family.config_class, strict=False)
    if config.num_attention_heads % config.num_kv_heads:
        raise msgspec.ValidationError("`num_key_value_heads` must divide `num_attention_heads`")
    if (routing := config.routing) and routing.top_k > routing.num_experts:
        raise msgspec.ValidationError("`num_experts_per_tok` is more than there are experts")
    return config


def _language_fields(raw: dict[str, Any], model: VisionModel) -> dict[str, Any]:
    text_config = msgspec.convert(raw.get("text_config") or {}, dict[str, Any])
    tied = raw.get("tie_word_embeddings", model.is_tied)
    return {"model_type": model.language_type} | text_config | {"tie_word_embeddings": tied}
