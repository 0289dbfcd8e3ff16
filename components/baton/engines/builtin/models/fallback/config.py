"""Tells from its config and its class whether a model of `transformers` can use the paged cache."""

import inspect
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from baton.engines.builtin.models.config import FULL, SLIDING, ModelConfig
from baton.engines.builtin.models.unsupported import UnsupportedModelError

_VERSION = f"transformers {transformers.__version__}"


class FallbackConfig(ModelConfig, frozen=True, kw_only=True):
    """The sizes of its KV cache are filled in when the model has run once."""

    is_native: ClassVar[bool] = False

    reason: str  # why it has no native family


def read_fallback_config(
    folder: Path, raw: dict[str, Any], extras: dict[str, Any]
) -> FallbackConfig:
    model_type = raw.get("model_type")
    architecture = (raw.get("architectures") or [model_type])[0]
    about = f"its architecture is {architecture} (model_type {model_type})"
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"{about}, which {_VERSION} does not know. A newer release may know it; code that "
            "comes with a model is not run"
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise msgspec.ValidationError(" ".join(str(error).split())) from None
    if problem := _problem(config, raw.get("architectures")):
        raise UnsupportedModelError(f"{about}, which {problem}")
    context = getattr(config, "max_position_embeddings", None) or extras["max_seq_len"]
    if context is None:
        raise UnsupportedModelError("its config names no context; give one with --max-seq-len")
    fields = {
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": context,
    }
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic"):  # these stretch the context
        fields["rope_parameters"] = rope
    return msgspec.convert(fields | extras, FallbackConfig)


def _problem(config: Any, architectures: list[str] | None) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "has an encoder and a decoder; the engine runs decoders alone"
    if problem := _attention_problem(config.get_text_config()):
        return problem
    if config.get_text_config() is not config:
        return "has more than a language model; save that part as a model of its own"
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None or (architectures and architectures[0] != model_class.__name__):
        return "is not a decoder that predicts the next token"
    arguments = inspect.signature(model_class.forward).parameters
    if getattr(model_class, "_is_stateful", False) or arguments.keys() & {"state", "cache_params"}:
        return "keeps a recurrent state; the engine's cache holds only keys and values"
    if not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size"):
        return "is an encoder, with bidirectional attention"
    if not model_class._can_set_attn_implementation():
        return f"takes no attention function in {_VERSION}"
    if not hasattr(config, "num_attention_heads"):
        return "has no attention heads"
    return None


def _attention_problem(config: Any) -> str | None:
    if others := set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}:
        return f"has layers of the type {min(others)}; the engine runs plain attention"
    if getattr(config, "kv_lora_rank", None):
        return "has latent attention; the engine's cache holds only whole keys and values"
    if getattr(config, "alibi", False):
        return "has ALiBi; the engine's attention adds no bias to its scores"
    if _has_unequal_heads(config.to_dict()):
        return "has heads of several sizes; the engine's cache holds one size"
    if getattr(config, "use_bidirectional_attention", False) in (True, "all"):
        return "has bidirectional attention"
    return None


def _has_unequal_heads(fields: dict[str, Any]) -> bool:
    sizes = [layer.get("head_dim") for layer in (fields.get("per_layer_config") or {}).values()]
    return len({fields.get("head_dim"), fields.get("global_head_dim"), *sizes} - {None}) > 1
