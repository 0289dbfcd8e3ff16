"""Every flag of `python -m baton.frontend`."""

import ipaddress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from baton.settings.declare import setting
from baton.settings.runtime import RuntimeSettings

_http = partial(setting, group="HTTP")
_routing = partial(setting, group="Routing")


def _to_host(text: str) -> str:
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
        read=_to_host,
    )
    port: int = _http(
        8000,
        "The port to listen on.",
        aliases=("--http-port",),
        env=("DYN_HTTP_PORT",),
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
