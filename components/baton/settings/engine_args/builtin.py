"""The built-in engine's options, from flags and from files written for TensorRT-LLM."""

from collections.abc import Iterator
from typing import Any

import msgspec

from baton.engines.builtin.options import BuiltinOptions
from baton.errors import BatonError
from baton.settings.engine_args import entries
from baton.settings.engine_args.layers import Merged
from baton.settings.schema.values import shown
from baton.settings.worker import Role

_ONE_DEVICE = "runs each worker on one device"
# Running without these would not be what the user asked for, so they are refused.
_IMPOSSIBLE = {
    "tensor_parallel_size": _ONE_DEVICE,
    "pipeline_parallel_size": _ONE_DEVICE,
    "context_parallel_size": _ONE_DEVICE,
    "moe_expert_parallel_size": _ONE_DEVICE,
    "moe_tensor_parallel_size": _ONE_DEVICE,
    "moe_cluster_parallel_size": _ONE_DEVICE,
    "enable_attention_dp": _ONE_DEVICE,
    "max_beam_width": "has no beam search",
    "enable_lora": "loads no LoRA adapters",
    "lora_config": "loads no LoRA adapters",
    "model_kwargs": "takes a model's configuration as it is",
    "custom_tokenizer": "takes Hugging Face tokenizers only",
}
_OPTION_NAMES = {
    "model": "model",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "dtype": "dtype",
    "load_format": "load_format",
    "max_batch_size": "max_batch_size",
    "max_num_tokens": "max_num_tokens",
    "max_seq_len": "max_seq_len",
    "kv_cache_config.tokens_per_block": "block_size",
    "kv_cache_config.free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "kv_cache_config.enable_block_reuse": "prefix_caching",
}
_DERIVED_FROM = (
    "cuda_graph_config",
    "disable_overlap_scheduler",
    "kv_cache_config.max_tokens",
    "cache_transceiver_config.kv_transfer_timeout_ms",
)
# Values that describe what the built-in engine does in any case.
_ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "backend": ("pytorch",),
    "trust_remote_code": (False,),
    "enable_chunked_prefill": (True,),
    "guided_decoding_backend": ("llguidance",),
    "kv_cache_config.dtype": ("auto",),
    "cache_transceiver_config.backend": ("NIXL", "DEFAULT"),
}


def builtin_options(merged: Merged, role: Role) -> tuple[dict[str, Any], list[str]]:
    """The fields of `BuiltinOptions`, and one notice that lists what the engine has no use for."""
    _refuse_impossible(merged)
    options = {name: _checked(merged, key, name) for key, name in _OPTION_NAMES.items()}
    options |= _derived(merged, role)
    given = {name: value for name, value in options.items() if value is not None}
    unused = ", ".join(_unused(merged))
    notices = [f"The built-in engine ignores what only tunes TensorRT-LLM: {unused}"]
    return msgspec.structs.asdict(BuiltinOptions(**given)), notices if unused else []


def _refuse_impossible(merged: Merged) -> None:
    for key, reason in _IMPOSSIBLE.items():
        value = merged.get(key)
        if value and (value is True or not isinstance(value, int) or value > 1):
            raise BatonError(
                f"{merged.where(key)} is {shown(value)}, but the built-in engine {reason}; "
                "remove the setting, or use --engine trtllm"
            )


def _checked(merged: Merged, key: str, name: str) -> Any:
    """TensorRT-LLM takes more types and load formats than the built-in engine."""
    value = merged.get(key)
    try:
        if value is not None:
            msgspec.convert({"model": "", name: value}, BuiltinOptions)
    except msgspec.ValidationError:
        raise BatonError(
            f"{merged.where(key)}: the built-in engine does not take {shown(value)}; "
            "see --help for its values, or use --engine trtllm"
        ) from None
    return value


def _derived(merged: Merged, role: Role) -> dict[str, Any]:
    settings = merged.settings
    return {
        "device": settings.device,
        "num_blocks": settings.num_kv_blocks,
        "gpu_memory_share": settings.gpu_memory_share,
        "cuda_graphs": merged.args.get("cuda_graph_config", {}) is not None,
        "overlap": False if merged.get("disable_overlap_scheduler") else None,
        # An aggregated worker needs NIXL only to pull embeddings, or to change its role.
        "handoff": "if-possible" if role == "aggregated" else True,
        "multimodal": settings.modality == "multimodal",
        "encode_only": role == "encode",
        "mm_processor_kwargs": settings.mm_processor_kwargs,
        "embedding_cache_bytes": int(settings.multimodal_embedding_cache_capacity_gb * 2**30),
        "lease_seconds": settings.kv_lease_seconds,
        "transfer_timeout_seconds": settings.kv_transfer_timeout_seconds,
        "logits_processors": settings.logits_processor,
    }


def _unused(merged: Merged) -> Iterator[str]:
    used = {*_IMPOSSIBLE, *_OPTION_NAMES, *_DERIVED_FROM}
    for entry in entries.flatten(merged.args, ""):
        if entry.key not in used and entry.value not in (None, {}, *_ALREADY_SO.get(entry.key, ())):
            yield entry.key
