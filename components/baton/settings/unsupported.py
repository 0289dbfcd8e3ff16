"""The flags of `dynamo.trtllm` that a Baton worker does not take, and why."""

from baton.settings.schema.setting import UnsupportedFlags

NO_DIFFUSION = "Baton serves language models, not diffusion models"
NO_GMS = "Baton does not load weights through the GPU memory service"

_OFF = ("false", "0", "no", "off")


def _flags(prefix: str | None, names: str) -> dict[str, str | None]:
    """Each name as a flag, with the variable that `prefix` makes of it."""
    return {
        f"--{name}": prefix + name.upper().replace("-", "_") if prefix else None
        for name in names.split()
    }


_DIFFUSION = """
    quant-algo quant-dynamic enable-teacache teacache-use-ret-steps teacache-thresh torch-dtype
    disable-torch-compile enable-fullgraph enable-cuda-graph attn-backend dit-ulysses-size
    dit-ring-size dit-cfg-size enable-layerwise-nvtx-marker skip-warmup default-height default-width
    default-num-inference-steps default-guidance-scale default-num-frames
    default-num-images-per-prompt
"""
_ROUTER = """
    router-mode router-session-affinity-ttl-secs router-session-affinity-mode
    active-decode-blocks-threshold active-prefill-tokens-threshold
    active-prefill-tokens-threshold-frac load-aware router-kv-overlap-score-credit
    router-kv-overlap-score-credit-decay router-kv-overlap-score-weight kv-overlap-score-weight
    router-prefill-load-scale router-decode-active-request-weight router-host-cache-hit-weight
    router-disk-cache-hit-weight router-temperature router-kv-events kv-events router-replica-sync
    router-track-active-blocks track-active-blocks router-track-output-blocks track-output-blocks
    router-assume-kv-reuse assume-kv-reuse router-track-prefill-tokens router-tracking-hash
    router-tracking-key-file router-tracking-key-id router-prefill-load-model router-ttl-secs
    router-approximate-cache-policy router-queue-threshold router-policy-config
    router-conditional-disagg router-conditional-disagg-config router-prefill-policy
    router-decode-policy router-event-threads router-queue-policy use-remote-indexer
    enable-session-prefix-index shared-cache-multiplier shared-cache-type router-predicted-ttl-secs
"""

UNSUPPORTED_FLAGS = (
    UnsupportedFlags(
        "Baton's workers fetch, check and decode images themselves",
        _flags("DYN_TRTLLM_", "frontend-decoding"),
        harmless=_OFF,
    ),
    UnsupportedFlags(
        "a Baton worker picks an image's encoder by its content, so no router needs these events",
        _flags("DYN_", "multimodal-embedding-cache-publisher"),
        harmless=_OFF,
    ),
    UnsupportedFlags(
        "it is an option for diffusion models, which Baton does not serve; "
        "tune a language model with `--extra-engine-args`",
        _flags("DYN_TRTLLM_", _DIFFUSION),
    ),
    UnsupportedFlags(
        NO_DIFFUSION,
        _flags("DYN_", "output-modalities media-output-fs-url media-output-http-url"),
        harmless=("text",),
    ),
    # No variables here: one environment often serves both a frontend and its workers.
    UnsupportedFlags(
        "routing is set on the frontend, for all workers alike", _flags(None, _ROUTER)
    ),
    UnsupportedFlags(
        "Baton sends each request to the attention rank that the router chose, by cached prefix",
        {
            "--conversation-affinity": "DYN_ENGINE_CONV_AFFINITY",
            "--conversation-affinity-dp-rank-source": "DYN_ENGINE_CONV_AFFINITY_DP_RANK_SOURCE",
        },
        harmless=("engine", *_OFF),
    ),
    UnsupportedFlags(
        "Baton sets up no KV connector; use `--host-cache-gb` to keep KV cache in host memory, "
        "or for TensorRT-LLM set `kv_connector_config` in the engine file",
        _flags("DYN_", "connector"),
        harmless=("none", "null", "nixl"),
    ),
    UnsupportedFlags(NO_GMS, _flags("DYN_TRTLLM_", "model-loader-extra-config"), harmless=("{}",)),
    UnsupportedFlags(
        "each Baton worker keeps its KV events under its own endpoint",
        _flags("DYN_", "kv-state-endpoint"),
    ),
    UnsupportedFlags(
        "Dynamo has replaced it with `--dyn-structural-tag`",
        {
            "--dyn-enable-structural-tag": "DYN_ENABLE_STRUCTURAL_TAG",
            "--dyn-structural-tag-scope": "DYN_STRUCTURAL_TAG_SCOPE",
            "--dyn-structural-tag-schema": "DYN_STRUCTURAL_TAG_SCHEMA",
        },
        harmless=_OFF,
    ),
)
