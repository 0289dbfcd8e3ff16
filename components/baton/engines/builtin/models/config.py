"""A model's shape, read from its config.json. What cannot be run exactly is refused here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from baton.contract import StartError
from baton.errors import BatonError
from baton.runtime.hub import read_model_json

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
VISION_ARCHITECTURE = "Idefics3ForConditionalGeneration"
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: dict[str, Any]
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    checkpoint_dtype: str | None
    context: int
    has_tower: bool = False  # whether this is the language half of a vision-language model


def read_config(folder: Path, name: str, max_seq_len: int | None = None) -> ModelConfig:
    """`name` is the model as the user gave it; `max_seq_len` shortens the context."""
    try:
        raw = read_model_json(folder / "config.json")
    except BatonError as error:
        raise StartError(str(error)) from None
    if problem := _unsupported_checkpoint(raw):
        raise _refusal(name, problem)
    try:
        # transformers knows each family's defaults and older key names.
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise several unrelated types
        raise StartError(f"{folder / 'config.json'} is not valid: {error}") from None
    tied_embeddings = config.tie_word_embeddings
    if has_tower := config.model_type == "idefics3":
        config = config.text_config
        if config.model_type not in ARCHITECTURES:
            raise _refusal(name, f"its language model is of the type {config.model_type}")
    context = max_seq_len or config.max_position_embeddings
    rope = _rope_parameters(config)
    if problem := _unsupported_layers(config, rope, context):
        raise _refusal(name, problem)
    family = config.model_type
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    heads = config.num_attention_heads
    return ModelConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        qkv_bias=family == "qwen2" or attention_bias,
        out_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_embeddings=tied_embeddings,
        checkpoint_dtype=raw.get("dtype") or raw.get("torch_dtype"),
        context=context,
        has_tower=has_tower,
    )


def _refusal(name: str, problem: str) -> StartError:
    return StartError(f"the built-in engine cannot run {name}: {problem}")


def _unsupported_checkpoint(raw: dict[str, Any]) -> str | None:
    known = ARCHITECTURES | {"idefics3": VISION_ARCHITECTURE}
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


def _unsupported_layers(config: Any, rope: dict[str, Any], context: int) -> str | None:
    if context > config.max_position_embeddings:
        return f"--max-seq-len is {context}, but its context is {config.max_position_embeddings}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}, not silu"
    if rope["rope_type"] not in ROPE_TYPES:
        return f"its RoPE scaling is {rope['rope_type']}, not one of {', '.join(ROPE_TYPES)}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return f"its partial_rotary_factor is {rope['partial_rotary_factor']}, not 1"
    window = _sliding_window(config)
    if window is not None and window < context:
        return (
            f"its sliding window of {window} tokens is shorter than the context of {context}; "
            f"pass --max-seq-len {window}"
        )
    return None


def _sliding_window(config: Any) -> int | None:
    slides = config.model_type == "mistral" or (
        config.model_type != "llama" and "sliding_attention" in config.layer_types
    )
    return config.sliding_window if slides else None


def _rope_parameters(config: Any) -> dict[str, Any]:
    """transformers 5 keeps them all in `rope_parameters`; 4 has `rope_theta` and `rope_scaling`."""
    rope = dict(getattr(config, "rope_parameters", None) or config.rope_scaling or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if "rope_theta" not in rope:
        rope["rope_theta"] = config.rope_theta
    return rope
