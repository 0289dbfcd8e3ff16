"""The settings that workers and the frontend share: how they find and reach each other."""

# ruff: noqa: RUF009 (`setting` returns a dataclass field, not a shared default)

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from baton.settings.schema.setting import setting

_cluster = partial(setting, group="Cluster")


def _tls(help: str, variable: str, **details: Any) -> Any:
    details |= {"env": (variable,), "exported": True, "must_exist": variable.endswith("_PATH")}
    return setting(None, help, group="Internal TLS", **details)


def to_name(text: str) -> str:
    """One part of an endpoint's path."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError(f"{text!r} may hold only letters, digits, '-' and '_'")
    return text


def _discovery_from(environ: Mapping[str, str]) -> str:
    if environ.get("ETCD_ENDPOINTS", "").strip():
        return "etcd"
    # Dynamo's Kubernetes operator sets this in every pod that it starts.
    return "kubernetes" if environ.get("DYN_PARENT_DGD_K8S_NAME", "").strip() else "file"


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    """Pass `flags.exported(settings)` to the environment before the runtime starts."""

    namespace: str = _cluster(
        "dynamo", "The Dynamo namespace.", env=("DYN_NAMESPACE",), metavar="NAME", read=to_name
    )
    discovery_backend: Literal["file", "etcd", "kubernetes", "mem"] = _cluster(
        "file",
        "How processes find each other. The default becomes `etcd` when `ETCD_ENDPOINTS` is set, "
        "and otherwise `kubernetes` under Dynamo's operator.",
        env=("DYN_DISCOVERY_BACKEND",),
        default_from=_discovery_from,
    )
    request_plane: Literal["tcp", "nats"] = _cluster(
        "tcp", "How requests reach workers.", env=("DYN_REQUEST_PLANE",)
    )
    response_plane: Literal["tcp", "quic"] = _cluster(
        "tcp",
        "How answers reach the frontend. Both sides must agree.",
        env=("DYN_RESPONSE_PLANE",),
        exported=True,
    )
    event_plane: Literal["zmq", "nats"] = _cluster(
        "zmq", "How KV events and load reach the router.", env=("DYN_EVENT_PLANE",)
    )
    state_dir: Path | None = _cluster(
        None,
        "Where the processes of one deployment keep file discovery and their other state.",
        env=("BATON_STATE_DIR",),
    )

    log_json: bool = setting(
        False,
        "Write each log line as a JSON object.",
        group="Logs",
        env=("DYN_LOGGING_JSONL",),
        exported=True,
    )
    log_requests: bool = setting(
        False,
        "Log each request's id, sizes and times. On by default when `DYN_LOG` is set.",
        group="Logs",
        env=("BATON_LOG_REQUESTS",),
        default_from=lambda environ: bool(environ.get("DYN_LOG", "").strip()),
    )

    tcp_tls_cert_path: Path | None = _tls("The TCP server's certificate.", "DYN_TCP_TLS_CERT_PATH")
    tcp_tls_key_path: Path | None = _tls("Its private key.", "DYN_TCP_TLS_KEY_PATH")
    tcp_tls_ca_cert_path: Path | None = _tls(
        "The authority that signs the servers' certificates.", "DYN_TCP_TLS_CA_CERT_PATH"
    )
    tcp_tls_insecure: bool | None = _tls("Trust any TCP server.", "DYN_TCP_TLS_INSECURE")
    tcp_tls_server_name: str | None = _tls(
        "The name to expect in a server's certificate.", "DYN_TCP_TLS_SERVER_NAME"
    )
    tcp_tls_handshake_timeout: int | None = _tls(
        "Seconds allowed for a handshake.", "DYN_TCP_TLS_HANDSHAKE_TIMEOUT_SECS", minimum=1
    )
    tcp_tls_client_cert_path: Path | None = _tls(
        "The certificate to show to TCP servers.", "DYN_TCP_TLS_CLIENT_CERT_PATH"
    )
    tcp_tls_client_key_path: Path | None = _tls("Its private key.", "DYN_TCP_TLS_CLIENT_KEY_PATH")
    tcp_tls_client_ca_cert_path: Path | None = _tls(
        "Admit only clients whose certificates this authority signed.",
        "DYN_TCP_TLS_CLIENT_CA_CERT_PATH",
    )
    nats_tls_ca_cert_path: Path | None = _tls(
        "The authority that signs the NATS server's certificate.", "NATS_TLS_CA_CERT_PATH"
    )
    nats_tls_insecure: bool | None = _tls("Trust any NATS server.", "NATS_TLS_INSECURE")
    nats_tls_client_cert_path: Path | None = _tls(
        "The certificate to show to the NATS server.", "NATS_TLS_CLIENT_CERT_PATH"
    )
    nats_tls_client_key_path: Path | None = _tls("Its private key.", "NATS_TLS_CLIENT_KEY_PATH")
