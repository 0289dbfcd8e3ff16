"""The graphs that the doctor runs, their environment, and how long it waits for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.frontend.settings import FrontendSettings
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

SERVED_NAME = "doctor"
CONTEXT_TOKENS = 2048
TRANSFER_VARIABLE = "BATON_KV_TRANSFER_TIMEOUT_SECONDS"

_DEPLOYMENT_PREFIXES = ("BATON_", "DYN_", "ETCD_", "NATS_")
_KEPT_VARIABLES = (
    "DYN_LOG",
    "DYN_TRTLLM_EXTRA_ENGINE_ARGS",
    "DYN_TRTLLM_OVERRIDE_ENGINE_ARGS",
    "TRTLLM_TRUST_REMOTE_CODE",
)


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    start: float  # for the download, and for each start of workers
    transfer: float = 20  # the engines' transfer timeout
    answer: float = 180  # a first request may compile kernels
    report: float = 10  # for an event or a statistic to arrive


def graph_of(groups: Mapping[str, Mapping[str, Any]], deadlines: Deadlines) -> dict[str, Any]:
    """`groups` has the further flags of each role's one worker. A group is named for its role."""
    args = {
        "engine": "trtllm",
        "served-model-name": SERVED_NAME,
        # These bound the memory, so that two engines fit on one GPU.
        "max-seq-len": CONTEXT_TOKENS,
        "max-num-tokens": CONTEXT_TOKENS,
        "max-batch-size": 8,
        "free-gpu-memory-fraction": 0.5,
        "trtllm.kv_cache_config.max_tokens": 8 * CONTEXT_TOKENS,
        "kv-transfer-timeout-seconds": deadlines.transfer,
        # The doctor pauses an engine on purpose, and has deadlines of its own.
        "engine-freeze-seconds": 0,
        "engine-step-seconds": deadlines.answer,
        "drain-seconds": deadlines.transfer + deadlines.answer,
        # A health check would show in the engine's statistics.
        "health-check-seconds": 0,
    }
    workers = {
        role: {"role": role, "restart": "never", "args": args | dict(flags)}
        for role, flags in groups.items()
    }
    # A migration would answer a request that a worker has failed.
    frontend = {"router-mode": "kv", "migration-limit": 0}
    return {"name": "doctor", "frontend": frontend, "workers": workers}


def two_rank_flag(config: Mapping[str, Any]) -> str:
    """TensorRT-LLM cannot divide an odd number of heads, but it can divide the layers."""
    text = config.get("text_config") or config
    heads = text.get("num_attention_heads") or 1
    kv_heads = text.get("num_key_value_heads") or heads
    divides = heads % 2 == 0 and (kv_heads % 2 == 0 or kv_heads == 1)
    return "tensor-parallel-size" if divides else "pipeline-parallel-size"


def isolation(environ: Mapping[str, str]) -> dict[str, str]:
    """Blanks the variables of a deployment, through which the doctor's workers would join it."""
    settings = (*settings_of(WorkerSettings), *settings_of(FrontendSettings))
    declared = {name for setting in settings for name in setting.env}
    return {
        name: ""
        for name in environ
        if (name in declared or name.startswith(_DEPLOYMENT_PREFIXES))
        and name not in _KEPT_VARIABLES
    }
