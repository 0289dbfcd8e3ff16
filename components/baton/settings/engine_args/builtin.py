"""The built-in engine's options, from a worker's settings and from files for TensorRT-LLM."""

from collections.abc import Iterator
from typing import Any

import msgspec

from baton.engines.builtin.options import BuiltinOptions
from baton.errors import BatonError
from baton.settings.engine_args import entries
from baton.settings.engine_args.merge import OTHER_UNITS, TRTLLM_NAMES, MergedArgs
from baton.settings.schema.setting import settings_of
from baton.settings.schema.values import shown
from baton.settings.worker import Role, WorkerSettings

# Running without these would not be what the user asked for, so they are refused.
_IMPOSSIBLE = {
    "pipeline_parallel_size": "gives each rank a part of every layer (--tensor-parallel-size)",
    "context_parallel_size": "divides a KV cache by heads (--tensor-parallel-size), not by tokens",
    "moe_cluster_parallel_size": "keeps one copy of each expert",
    "enable_attention_dp": "runs every request on all of a worker's ranks",
    "max_beam_width": "has no beam search",
    "enable_lora": "loads no LoRA adapters",
    "lora_config": "loads no LoRA adapters",
    "model_kwargs": "takes a model's configuration as it is",
    "custom_tokenizer": "takes Hugging Face tokenizers only",
}
# The setting behind each option that has one.
_SETTINGS = {
    option: setting.name
    for setting in settings_of(WorkerSettings)
    if (option := setting.builtin_option or setting.name) in BuiltinOptions.__struct_fields__
}
# Options that only an engine file turns off: TensorRT-LLM's key, and the value that does it.
_TURNED_OFF_BY = {
    "prefix_caching": ("kv_cache_config.enable_block_reuse", False),
    "cuda_graphs": ("cuda_graph_config", None),
    "overlap": ("disable_overlap_scheduler", True),
}
_EXPERT_GROUPS, _RANKS_PER_EXPERT = "moe_expert_parallel_size", "moe_tensor_parallel_size"
_KV_CACHE_DTYPES = ("auto", "fp8")
# Values that describe what the built-in engine does in any case.
_ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "backend": ("pytorch",),
    "trust_remote_code": (False,),
    "enable_chunked_prefill": (True,),
    "guided_decoding_backend": ("llguidance",),
    "cache_transceiver_config.backend": ("NIXL", "DEFAULT"),
}


def builtin_options(merged: MergedArgs, role: Role) -> tuple[dict[str, Any], list[str]]:
    """The fields of `BuiltinOptions`, and one notice that lists what the engine has no use for."""
    _refuse_impossible(merged)
    _refuse_misplaced_ranks(merged, role)
    options = {option: _checked(merged, option) for option in _SETTINGS}
    options |= _derived(merged.settings, role)
    options["expert_parallel_size"] = _expert_groups(merged)
    args = {entry.key: entry.value for entry in entries.flatten(merged.args, "")}
    for option, (key, off) in _TURNED_OFF_BY.items():
        if key in args and args[key] is off:
            options[option] = False
    ignored = list(_unused(args))
    if options["host_cache_gb"] and not options.get("prefix_caching", True) and role != "encode":
        _refuse_flagged_host_cache(merged)
        options["host_cache_gb"] = 0.0
        ignored.append(OTHER_UNITS["host_cache_gb"])
    given = {name: value for name, value in options.items() if value is not None}
    unused = ", ".join(ignored)
    notices = [f"The built-in engine ignores what only tunes TensorRT-LLM: {unused}"]
    return msgspec.structs.asdict(BuiltinOptions(**given)), notices if unused else []


def _refuse_impossible(merged: MergedArgs) -> None:
    for key, reason in _IMPOSSIBLE.items():
        value = merged.get(key)
        asks_for_it = value > 1 if type(value) is int else bool(value)
        if asks_for_it:
            raise BatonError(
                f"{merged.where(key)} is {shown(value)}, but the built-in engine {reason}; "
                "remove the setting, or use --engine trtllm"
            )


def _refuse_misplaced_ranks(merged: MergedArgs, role: Role) -> None:
    size = merged.settings.tensor_parallel_size
    if size == 1:
        return
    given = f"{merged.where('tensor_parallel_size')} is {size}"
    if role == "encode":
        raise BatonError(
            f"{given}, but an encode worker of the built-in engine runs on one device; "
            "start more encode workers in place of a larger one"
        )
    if (per_node := merged.settings.gpus_per_node or size) < size:
        raise BatonError(
            f"{given} and {merged.where('gpus_per_node')} is {per_node}, but the built-in engine "
            "keeps its ranks on one machine; remove the second, or use --engine trtllm"
        )
    if merged.settings.engine_client == "in-process":
        raise BatonError(
            f"{given}, and a built-in engine with several ranks needs a process of its own; "
            "remove --engine-client in-process"
        )


def _refuse_flagged_host_cache(merged: MergedArgs) -> None:
    """An engine file may have both keys, since TensorRT-LLM also parks paused requests there."""
    if "host_cache_gb" in merged.fields_set:
        key, _ = _TURNED_OFF_BY["prefix_caching"]
        raise BatonError(
            f"--host-cache-gb keeps cached prefixes, but {merged.where(key)} is false, which turns "
            "prefix caching off; remove one of the two"
        )


def _expert_groups(merged: MergedArgs) -> int:
    """As in TensorRT-LLM, the two sizes multiply to the ranks, and either implies the other."""
    ranks = merged.settings.tensor_parallel_size
    # TensorRT-LLM writes -1 for a size that is not set.
    keys = (_EXPERT_GROUPS, _RANKS_PER_EXPERT)
    sizes = {key: merged.get(key) for key in keys if (merged.get(key) or 0) > 0}
    for key, size in sizes.items():
        if ranks % size:
            raise BatonError(
                f"{merged.where(key)} is {size}, which does not divide the worker's {ranks} "
                f"rank(s); set --tensor-parallel-size to a multiple of {size}"
            )
    implied: int = ranks // sizes.get(_RANKS_PER_EXPERT, ranks)
    groups: int = sizes.get(_EXPERT_GROUPS, implied)
    if _RANKS_PER_EXPERT in sizes and groups != implied:
        given = " and ".join(f"{merged.where(key)} is {size}" for key, size in sizes.items())
        raise BatonError(
            f"{given}, but they must multiply to --tensor-parallel-size, which is {ranks}; "
            "remove one of the two"
        )
    return groups


def _checked(merged: MergedArgs, option: str) -> Any:
    """An engine file can name more types and load formats than the built-in engine has."""
    name = _SETTINGS[option]
    value = getattr(merged.settings, name)
    if option == "kv_cache_dtype" and value not in _KV_CACHE_DTYPES:
        return None  # it is listed as unused
    try:
        if value is not None and name in TRTLLM_NAMES:
            msgspec.convert({"model": "", option: value}, BuiltinOptions)
    except (msgspec.ValidationError, UnicodeEncodeError):
        raise BatonError(
            f"{merged.where(TRTLLM_NAMES[name])}: the built-in engine does not take "
            f"{shown(value)}; see --help for its values, or use --engine trtllm"
        ) from None
    return value


def _derived(settings: WorkerSettings, role: Role) -> dict[str, Any]:
    return {
        # An aggregated worker needs NIXL only to pull embeddings, or to change its role.
        "handoff": "if-possible" if role == "aggregated" else True,
        "multimodal": settings.modality == "multimodal",
        "encode_only": role == "encode",
        "embedding_cache_bytes": int(settings.multimodal_embedding_cache_capacity_gb * 2**30),
    }


def _unused(args: dict[str, Any]) -> Iterator[str]:
    used = {*_IMPOSSIBLE, _RANKS_PER_EXPERT, *(key for key, _ in _TURNED_OFF_BY.values())}
    used |= {
        key for name, key in (TRTLLM_NAMES | OTHER_UNITS).items() if name in _SETTINGS.values()
    }
    if args.get("kv_cache_config.dtype") not in _KV_CACHE_DTYPES:
        used.remove("kv_cache_config.dtype")
    for key, value in args.items():
        if key not in used and value not in (None, {}, *_ALREADY_SO.get(key, ())):
            yield key
