"""Translates the option names of earlier TensorRT-LLM releases into today's."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from baton.errors import BatonError
from baton.settings.engine_args.entries import Entry, KeyPath, dotted
from baton.settings.engine_args.keywords import Keywords, accepts
from baton.settings.schema.suggestions import suggestion
from baton.settings.schema.values import shown, to_bool

RENAMED = {
    "build_config.max_batch_size": "max_batch_size",
    "build_config.max_num_tokens": "max_num_tokens",
    "build_config.max_seq_len": "max_seq_len",
    "build_config.max_input_len": "max_input_len",
    "build_config.max_beam_width": "max_beam_width",
    "build_config.plugin_config.tokens_per_block": "kv_cache_config.tokens_per_block",
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "moe_backend": "moe_config.backend",
    "moe_max_num_tokens": "moe_config.max_num_tokens",
    "moe_load_balancer": "moe_config.load_balancer",
    "autotuner_enabled": "enable_autotuner",
    "torch_compile_fullgraph": "torch_compile_config.enable_fullgraph",
    "torch_compile_inductor_enabled": "torch_compile_config.enable_inductor",
    "torch_compile_piecewise_cuda_graph": "torch_compile_config.enable_piecewise_cuda_graph",
    "torch_compile_enable_userbuffers": "torch_compile_config.enable_userbuffers",
    "cache_transceiver_config.max_num_tokens": "cache_transceiver_config.max_tokens_in_buffer",
}
# A switch's new key, and its value there when the switch is on and when it is off.
SWITCHES: dict[str, tuple[str, Any, Any]] = {
    "enable_overlap_scheduler": ("disable_overlap_scheduler", False, True),
    "use_cuda_graph": ("cuda_graph_config", {}, None),
    "torch_compile_enabled": ("torch_compile_config", {}, None),
    "enable_sleep": ("sleep_config", {}, None),
}
RETIRED = (
    "build_config",
    "pytorch_backend_config",
    "enable_trtllm_decoder",
    "enable_trtllm_sampler",
    "use_torch_sampler",
    "mixed_sampler",
    "sampler_type",
    "disable_flashinfer_sampling",
    "fail_fast_on_attention_window_too_large",
    "kv_cache_config.onboard_blocks",
)
TENSORRT_ONLY = (
    "enable_build_cache",
    "fast_build",
    "workspace",
    "quant_config",
    "calib_config",
    "batching_type",
    "extended_runtime_perf_knob_config",
)
_PYTORCH_ONLY = "Baton runs TensorRT-LLM's PyTorch backend"


def translate(entries: Iterable[Entry], keywords: Keywords) -> tuple[list[Entry], list[str]]:
    """Entries under today's names, in an order that lets an explicit new name win, and notices."""
    current: list[Entry] = []
    translated: list[Entry] = []
    notices: list[str] = []
    for entry in entries:
        new = _translate(entry, keywords)
        if new is entry:
            current.append(entry)
        elif new is None:
            retired = f"{entry.where}: {shown(entry.value)}"
            notices.append(f"{retired} is left out, as TensorRT-LLM no longer offers it")
        else:
            translated.append(new)
            notices.append(f"{entry.where} is an older name, now {new.key}")
    # A feature that is switched off stays off, whatever tuning for it follows.
    translated.sort(key=lambda entry: entry.value is None)
    return translated + current, notices


def _translate(entry: Entry, keywords: Keywords) -> Entry | None:
    if entry.path[0] == "pytorch_backend_config" and len(entry.path) > 1:
        return _translate(entry.moved(entry.path[1:]), keywords)
    _refuse_other_backends(entry)
    if entry.key == "moe_config.backend" and str(entry.value).upper() == "WIDEEP":
        return entry if accepts(keywords, entry.path, "WIDEEP") else None
    if accepts(keywords, entry.path):
        return entry
    for old, new in RENAMED.items():
        if (rest := _below(entry, old)) is not None:
            return _translate(entry.moved((*new.split("."), *rest)), keywords)
    if entry.key in SWITCHES:
        return _switched(entry)
    _refuse_misspelt(entry)
    return None if any(_below(entry, old) is not None for old in RETIRED) else entry


def _refuse_other_backends(entry: Entry) -> None:
    if entry.key == "backend" and str(entry.value).strip().lower() != "pytorch":
        raise BatonError(
            f"{entry.where} is {shown(entry.value)}, but {_PYTORCH_ONLY}; "
            "write 'pytorch', or remove the key"
        )
    if entry.path[0] in TENSORRT_ONLY:
        raise BatonError(
            f"{entry.places[0]}: {entry.path[0]} is for the TensorRT backend, and {_PYTORCH_ONLY}, "
            "which takes its quantization from the checkpoint; remove the key"
        )


def _refuse_misspelt(entry: Entry) -> None:
    """Most of `build_config` is dropped, so a misspelt limit there would vanish in silence."""
    section = dotted(entry.path[:-1])
    kept = (old.rpartition(".")[2] for old in RENAMED if old.rpartition(".")[0] == section)
    if section.startswith("build_config") and (
        near := suggestion(entry.path[-1], kept, cutoff=0.9)
    ):
        raise BatonError(f"{entry.places[-1]}: unknown key {entry.path[-1]!r} in {section}{near}")


def _switched(entry: Entry) -> Entry:
    key, on, off = SWITCHES[entry.key]
    try:
        return replace(entry.moved((key,)), value=on if to_bool(entry.value) else off)
    except ValueError as error:
        raise BatonError(f"{entry.where}: {error}") from None


def _below(entry: Entry, key: str) -> KeyPath | None:
    """The rest of the entry's path, if it starts with the dotted `key`."""
    start = tuple(key.split("."))
    return entry.path[len(start) :] if entry.path[: len(start)] == start else None
