"""The roles that a loaded engine could take. TensorRT-LLM's settings are fixed at its start."""

from typing import Any

from baton.contract import EngineInfo, EngineRole
from baton.engines.trtllm.library import Library


def role_refusals(
    first_role: EngineRole, library: Library, args: Any, info: EngineInfo
) -> dict[EngineRole, str]:
    """`args` is `LLM.args`. The role that it was started in is the user's own choice."""
    refusals: dict[EngineRole, str] = {"encode": "an encode worker has to be started as one"}
    if not (args.disable_overlap_scheduler or library.overlaps_context_only):
        refusals["prefill"] = (
            f"TensorRT-LLM {library.version} may refuse to prefill under the overlap scheduler; "
            "start the worker with disable_overlap_scheduler: true"
        )
    if first_role == "decode" and not info.prefills_whole_context:
        refusals["prefill"] = refusals["aggregated"] = (
            f"it could not compute prompts of over {info.max_num_tokens} tokens (max_num_tokens); "
            "start the worker with enable_chunked_prefill: true"
        )
    if getattr(args.cache_transceiver_config, "backend", None) is None:
        refusals["prefill"] = refusals["decode"] = (
            "TensorRT-LLM has no cache transceiver; start the worker with "
            "cache_transceiver_config: {backend: NIXL, kv_transfer_timeout_ms: 60000}"
        )
    refusals.pop(first_role, None)
    return refusals
