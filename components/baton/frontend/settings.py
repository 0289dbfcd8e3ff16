"""Every flag of `python -m baton.frontend`."""

import ipaddress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from baton.errors import BatonError
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import setting

INNER_HOST = "127.0.0.1"

_http = partial(setting, group="HTTP")
_routing = partial(setting, group="Routing")
_kv = partial(setting, group="The kv router")


def to_host(text: str) -> str:
    return "127.0.0.1" if text == "localhost" else str(ipaddress.ip_address(text))


@dataclass(frozen=True, kw_only=True)
class FrontendSettings(RuntimeSettings):
    """Serve the OpenAI API, and route each request to workers."""

    host: str = _http(
        "127.0.0.1",
        "The IP address to listen on.",
        aliases=("--http-host",),
        env=("DYN_HTTP_HOST",),
        metavar="ADDRESS",
        read=to_host,
    )
    port: int = _http(
        8000,
        "The port to listen on.",
        aliases=("--http-port",),
        env=("DYN_HTTP_PORT",),
        minimum=1,
        maximum=65535,
    )
    inner_port: int | None = _http(
        None,
        "Listen on this port of 127.0.0.1, and leave `--host` and `--port` to an open gateway. "
        "A graph sets this itself.",
        minimum=1,
        maximum=65535,
    )
    drain_seconds: int = _http(
        30,
        "How long open requests get to finish after SIGTERM.",
        env=("DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS",),
        minimum=0,
        exported=True,
    )
    enable_anthropic_api: bool = _http(
        True,
        "Also serve Anthropic's `/v1/messages`.",
        env=("DYN_ENABLE_ANTHROPIC_API",),
    )
    enable_admin_api: bool = _http(
        False,
        "Serve Dynamo's `/busy_threshold` route, which asks for no credentials.",
        env=("BATON_ENABLE_ADMIN_API",),
    )
    tokenizer_cache_bytes: int = _http(
        64 * 2**20,
        "How much memory may hold the tokens of earlier prompts, to spare tokenizing them again.",
        env=("DYN_TOKENIZER_CACHE_BYTES",),
        minimum=1,
        maximum=2**63 - 1,
        exported=True,
    )
    router_mode: Literal["kv", "round-robin", "random"] = _routing(
        "kv",
        "How a worker is chosen. `kv` weighs its cached prefix against its load.",
        env=("DYN_ROUTER_MODE",),
    )
    migration_limit: int = _routing(
        3,
        "How often a request may move to another worker when its own fails.",
        env=("DYN_MIGRATION_LIMIT",),
        minimum=0,
        maximum=2**32 - 1,
    )
    worker_silence_seconds: int = _routing(
        600,
        "Move a request whose worker has sent nothing for this long, time in its queue included.",
        env=("DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS",),
        minimum=1,
        exported=True,
    )
    namespace_prefix: str | None = _routing(
        None,
        "Serve the workers of every namespace that begins with this.",
        env=("DYN_NAMESPACE_PREFIX",),
    )
    active_decode_blocks_threshold: float | None = _routing(
        None,
        "Pass over a worker that reports more than this share of its KV pool in use, and refuse "
        "requests while all do.",
        env=("DYN_ACTIVE_DECODE_BLOCKS_THRESHOLD",),
        minimum=0,
        maximum=1,
    )
    active_prefill_tokens_threshold: int | None = _routing(
        None,
        "The same for a worker with more than this many prompt tokens still to compute.",
        env=("DYN_ACTIVE_PREFILL_TOKENS_THRESHOLD",),
        minimum=0,
        maximum=2**63 - 1,
    )

    router_kv_overlap_score_credit: float = _kv(
        3.0,
        "What a cached block is worth, in blocks of other work. More keeps a prefix on its "
        "worker, and 0 routes by load alone.",
        env=("DYN_ROUTER_KV_OVERLAP_SCORE_CREDIT",),
        minimum=0,
    )
    router_prefill_load_scale: float = _kv(
        1.0,
        "The weight of a block still to compute, against one that a running answer holds.",
        aliases=("--router-kv-overlap-score-weight", "--kv-overlap-score-weight"),
        env=("DYN_ROUTER_PREFILL_LOAD_SCALE", "DYN_ROUTER_KV_OVERLAP_SCORE_WEIGHT"),
        minimum=0,
    )
    router_decode_active_request_weight: float = _kv(
        4.0,
        "What each open request adds to a worker's load, in blocks.",
        env=("DYN_ROUTER_DECODE_ACTIVE_REQUEST_WEIGHT",),
        minimum=0,
    )
    router_temperature: float = _kv(
        0.0,
        "Above 0, the worker is drawn at random, and a cheaper one more often.",
        env=("DYN_ROUTER_TEMPERATURE",),
        minimum=0,
    )
    router_kv_events: bool = _kv(
        True,
        "Learn the caches from the workers' events. Otherwise guess them from past routing.",
        aliases=("--kv-events",),
        env=("DYN_ROUTER_USE_KV_EVENTS",),
    )
    router_event_threads: int = _kv(
        4,
        "The threads that keep the index of the workers' caches. With 1 it takes less memory.",
        env=("DYN_ROUTER_EVENT_THREADS",),
        minimum=1,
        maximum=1024,
    )
    router_replica_sync: bool = _kv(
        False,
        "Share the count of open requests with the other frontends.",
        env=("DYN_ROUTER_REPLICA_SYNC",),
    )
    conditional_disagg: bool = _kv(
        False,
        "Let a decode worker that holds most of a prompt compute the rest itself.",
        aliases=("--router-conditional-disagg",),
        env=("DYN_ROUTER_CONDITIONAL_DISAGG",),
    )
    conditional_disagg_tokens: int = _kv(
        128,
        "It does so when it lacks fewer tokens than this.",
        env=("DYN_ROUTER_CONDITIONAL_DISAGG_EFF_ISL_THRESHOLD",),
        minimum=1,
        maximum=2**32 - 1,
    )
    conditional_disagg_share: float = _kv(
        0.7,
        "And when they are less than this share of the prompt.",
        env=("DYN_ROUTER_CONDITIONAL_DISAGG_EFF_ISL_RATIO_THRESHOLD",),
        above=0,
        maximum=1,
    )

    def __post_init__(self) -> None:
        if self.conditional_disagg and not (self.router_mode == "kv" and self.router_kv_events):
            raise BatonError(
                "--conditional-disagg needs to know the workers' caches: "
                "use --router-mode kv, with its KV events"
            )

    @property
    def own_address(self) -> tuple[str, int]:
        """Where the process itself listens. Clients use `host` and `port` either way."""
        return (INNER_HOST, self.inner_port) if self.inner_port else (self.host, self.port)
