"""Every flag of `python -m baton.gateways`."""

# ruff: noqa: RUF009 (`setting` returns a dataclass field, not a shared default)

import dataclasses
import ipaddress
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from baton.errors import BatonError
from baton.frontend.settings import to_host
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.setting import setting

API_KEY_VARIABLE = "BATON_API_KEY"
OPEN_ROLE = "open-gateway"
MAX_BODY_MB = 4096

_http = partial(setting, group="HTTP")
_access = partial(setting, group="Access")


def _to_frontend_url(text: str) -> str:
    url = urlsplit(text)
    is_bare = url.path in ("", "/") and not (url.query or url.fragment or "@" in url.netloc)
    if not (url.scheme in ("http", "https") and url.hostname and url.port != 0 and is_bare):
        raise ValueError("expected a scheme, a host and a port, such as http://127.0.0.1:8000")
    return f"{url.scheme}://{url.netloc}"


def _to_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key may hold only visible ASCII characters, and no spaces")
    return text


def _as_for_workers(name: str) -> Any:
    field = RuntimeSettings.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """Guard the frontend with a key and TLS, and serve Triton's and KServe's routes beside it."""

    host: str = _http("127.0.0.1", "The IP address to listen on.", metavar="ADDRESS", read=to_host)
    port: int = _http(8080, "The port to listen on.", minimum=1, maximum=65535)
    frontend_url: tuple[str, ...] = _http(
        ("http://127.0.0.1:8000",),
        "A frontend to pass requests to. Repeat it for several. A graph sets this itself.",
        env=("BATON_FRONTEND_URL",),
        metavar="URL",
        read=_to_frontend_url,
    )
    max_body_mb: float = _http(
        32.0,
        "The largest request body in MiB, after decompression. A larger one gets a 413.",
        above=0,
        maximum=MAX_BODY_MB,
    )
    drain_seconds: int = _http(30, "How long open requests get to finish after SIGTERM.", minimum=0)
    retry_seconds: float = _http(
        10.0,
        "How long a request waits for a worker or a frontend to return, before it gets a 503. "
        "With 0 no request is sent again.",
        env=("BATON_RETRY_SECONDS",),
        minimum=0,
    )

    api_key: str | None = _access(
        None,
        "The key that clients send as `Authorization: Bearer` or as `x-api-key`. Prefer the "
        "variable, since other users of the host can read a command line.",
        env=(API_KEY_VARIABLE,),
        metavar="KEY",
        read=_to_key,
    )
    tls_cert_path: Path | None = _access(
        None, "Serve HTTPS with this certificate chain, in PEM.", aliases=("--tls-cert",)
    )
    tls_key_path: Path | None = _access(
        None, "Its private key, in PEM with no passphrase.", aliases=("--tls-key",)
    )
    allow_worker_pinning: bool = _access(
        False, "Let a client choose its workers, by `nvext` or by Dynamo's headers."
    )
    open: bool = _access(
        False,
        "Stand in for the frontend's own port: take no key, remove no header or field, and pass "
        "on every path. A graph starts such a gateway itself.",
    )

    state_dir: Path | None = _as_for_workers("state_dir")
    log_json: bool = _as_for_workers("log_json")
    log_requests: bool = _as_for_workers("log_requests")

    def __post_init__(self) -> None:
        if (self.tls_cert_path is None) != (self.tls_key_path is None):
            raise BatonError("TLS needs both --tls-cert-path and --tls-key-path")
        if self.open and self.api_key:
            raise BatonError(
                f"--open asks for no key; leave it out, or unset --api-key and {API_KEY_VARIABLE}"
            )

    @property
    def role(self) -> str:
        return OPEN_ROLE if self.open else "gateway"

    @property
    def max_body_bytes(self) -> int:
        return max(1, int(self.max_body_mb * 2**20))

    def url(self, host: str | None = None) -> str:
        """Where it listens, or where a client that knows it as `host` finds it."""
        host = host or self.host
        scheme = "https" if self.tls_cert_path else "http"
        address = f"[{host}]" if ":" in host else host
        return f"{scheme}://{address}:{self.port}"

    def exposure_warning(self) -> str | None:
        if self.open or self.api_key or ipaddress.ip_address(self.host).is_loopback:
            return None
        return (
            f"the gateway listens on {self.host} without an API key, so anyone who can reach port "
            f"{self.port} can use the model; set {API_KEY_VARIABLE}"
        )
