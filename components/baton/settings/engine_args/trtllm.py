"""The exact keywords for TensorRT-LLM's `LLM`."""

import math
from collections.abc import Iterator
from typing import Any

from baton.engines.trtllm.arguments import adjust_arguments, argument_problems
from baton.engines.trtllm.options import TrtllmOptions
from baton.errors import BatonError
from baton.settings.engine_args import entries
from baton.settings.engine_args.merge import MergedArgs
from baton.settings.worker import DECODING_ROLES, Role

_HANDOFF_ROLES = ("prefill", "decode")
_NGRAM_SIZE = 4
_TRANSFER_TIMEOUT_SECONDS = 60
_EVENT_BUFFER_SIZE = 100_000
# A model's own default for one of these applies only if the argument is not passed at all.
_MODEL_DEFAULTS = ("kv_cache_config.tokens_per_block", "kv_cache_config.dtype")


def trtllm_args(merged: MergedArgs, role: Role) -> tuple[dict[str, Any], list[str]]:
    """The keywords, and notices about them."""
    settings = merged.settings
    args = _defaults(merged, role)
    passed = (
        entry
        for entry in entries.flatten(merged.args, "")
        if entry.key not in _MODEL_DEFAULTS or merged.is_given(entry.key)
    )
    entries.apply(args, passed)
    if settings.gpu_memory_share < 1:
        scaled = settings.free_gpu_memory_fraction * settings.gpu_memory_share
        args["kv_cache_config"]["free_gpu_memory_fraction"] = round(scaled, 6)
    if problem := next(_problems(merged, args, role), None):
        raise BatonError(problem)
    notices = list(_notices(merged, args, role))
    args.pop("num_postprocess_workers", None)
    notices += adjust_arguments(args, has_processors=bool(settings.logits_processor))
    return args, notices


def _drafts(merged: MergedArgs, role: Role) -> bool:
    """An engine file's own kind of speculation wins over the flag."""
    has_own = any(entry.path[0] == "speculative_config" for entry in merged.written)
    return bool(merged.settings.speculative_tokens) and role in DECODING_ROLES and not has_own


def _defaults(merged: MergedArgs, role: Role) -> dict[str, Any]:
    settings = merged.settings
    args: dict[str, Any] = {
        "backend": "pytorch",
        # Some releases refuse context-only requests under the overlap scheduler.
        "disable_overlap_scheduler": role == "prefill",
        "enable_iter_perf_stats": settings.publishes_forward_passes,
        "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"},
        "kv_cache_config": {},
    }
    if settings.publish_kv_events:
        args["kv_cache_config"]["event_buffer_max_size"] = _EVENT_BUFFER_SIZE
    if settings.num_kv_blocks:
        args["kv_cache_config"]["max_tokens"] = settings.num_kv_blocks * settings.kv_block_size
    if settings.host_cache_gb:
        # Each of its ranks takes this many bytes.
        size = int(settings.host_cache_gb * 2**30) // merged.num_ranks
        args["kv_cache_config"]["host_cache_size"] = size
    if _drafts(merged, role):
        args["disable_overlap_scheduler"] = True  # its n-gram drafter needs the last token
        args["speculative_config"] = {
            "decoding_type": "NGram",
            "max_draft_len": settings.speculative_tokens,
            "max_matching_ngram_size": _NGRAM_SIZE,
            "is_public_pool": False,  # or one client's text would speed up another's
        }
    if role in _HANDOFF_ROLES:
        seconds = settings.kv_transfer_timeout_seconds or _TRANSFER_TIMEOUT_SECONDS
        args["cache_transceiver_config"] = {
            "backend": "NIXL",
            "kv_transfer_timeout_ms": math.ceil(seconds * 1000),
        }
    return args


def _problems(merged: MergedArgs, args: dict[str, Any], role: Role) -> Iterator[str]:
    """What TensorRT-LLM would refuse only after a long start, or fail on at the first request."""
    settings = merged.settings
    if settings.device not in ("auto", "cuda", "cuda:0"):
        yield (
            f"--device {settings.device}: TensorRT-LLM runs on the first visible GPUs; "
            "choose them with CUDA_VISIBLE_DEVICES, or use --engine builtin"
        )
    key = "cache_transceiver_config.backend"
    if role in _HANDOFF_ROLES and entries.get(args, key) is None:
        yield f"{merged.where(key)}: a {role} worker needs a backend; remove the key to get NIXL"
    key = "kv_cache_config.kv_cache_event_hash_algo"
    if settings.publish_kv_events and merged.get(key) == "v2_sha256":
        yield f"{merged.where(key)}: the router needs 64-bit hashes; use v2_sha256_64"
    key = "cuda_graph_config.max_batch_size"
    sizes, largest = merged.get("cuda_graph_config.batch_sizes"), merged.get(key)
    if sizes and largest and max(sizes) != largest:
        yield f"{merged.where(key)}: must equal the largest of batch_sizes, {max(sizes)}"
    ranks = settings.tensor_parallel_size * (merged.get("context_parallel_size") or 1)
    if (experts := settings.expert_parallel_size) and ranks % experts:
        yield (
            f"{merged.where('moe_expert_parallel_size')}: {experts} expert groups cannot be "
            f"divided among {ranks} tensor-parallel GPU(s); set --tensor-parallel-size"
        )
    multimodal = settings.modality == "multimodal"
    yield from argument_problems(TrtllmOptions(role, args, settings.logits_processor, multimodal))


def _notices(merged: MergedArgs, args: dict[str, Any], role: Role) -> Iterator[str]:
    settings = merged.settings
    if args.get("num_postprocess_workers"):
        yield f"{merged.where('num_postprocess_workers')} is left out: the frontend detokenizes"
    if settings.speculative_tokens and role in DECODING_ROLES and not _drafts(merged, role):
        yield f"{merged.where('speculative_config')} overrules --speculative-tokens"
    if settings.kv_lease_seconds:
        yield (
            "--kv-lease-seconds has no effect on TensorRT-LLM, "
            "which holds a prompt's blocks for --kv-transfer-timeout-seconds"
        )
    if settings.dyn_structural_tag and settings.guided_decoding_backend != "xgrammar":
        yield (
            "--dyn-structural-tag needs --guided-decoding-backend xgrammar; "
            "without it, a request that Dynamo gives a structural tag is refused"
        )
    for key in ("kv_cache_config.event_buffer_max_size", "kv_cache_config.enable_block_reuse"):
        if settings.publish_kv_events and merged.get(key) == 0:
            yield f"{merged.where(key)} turns KV events off, so the router sees no cached prefix"
    key = "cache_transceiver_config.kv_transfer_timeout_ms"
    if role in _HANDOFF_ROLES and entries.get(args, key) is None:
        yield f"{merged.where(key)} is null, so blocks that no decode worker pulls are never freed"
