"""Baton's defaults for the variables that Dynamo reads. The user's own values win."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from baton.runtime.binding import LISTENERS
from baton.runtime.logs import QUIET_DYNAMO
from baton.runtime.state import StateDir
from baton.settings.runtime import RuntimeSettings
from baton.settings.schema.flags import exported


def broker_addresses(sockets: Path) -> tuple[str, str]:
    """Where publishers connect, and where subscribers do."""
    return f"ipc://{sockets}/events-in", f"ipc://{sockets}/events-out"


def broker_url(sockets: Path) -> str:
    return "xsub={} , xpub={}".format(*broker_addresses(sockets))


def dynamo_defaults(settings: RuntimeSettings, state_dir: StateDir) -> dict[str, str]:
    defaults = {"DYN_LOG": QUIET_DYNAMO}
    if not sys.stderr.isatty():
        defaults["DYN_SDK_DISABLE_ANSI_LOGGING"] = "1"
    # Whoever picks etcd or Kubernetes has peers on other hosts, and gets Dynamo's own defaults.
    if settings.discovery_backend in ("file", "mem"):
        defaults |= dict.fromkeys(LISTENERS, "127.0.0.1")
        defaults["DYN_FILE_KV"] = str(state_dir.discovery)
        if settings.event_plane == "zmq":
            defaults["DYN_ZMQ_BROKER_URL"] = broker_url(state_dir.sockets)
    else:
        defaults["UCX_NET_DEVICES"] = "all"  # or the KV cache could move only over loopback
    return defaults


def without_proxy_for_addresses(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that take Dynamo's HTTP client straight to any IP address.

    Workers serve their tokenizers at such addresses, and a hub has a name.
    """
    given = environ.get("NO_PROXY") or environ.get("no_proxy")
    hosts = ",".join(filter(None, [given, "localhost,0.0.0.0/0,::/0"]))
    return {"NO_PROXY": hosts, "no_proxy": hosts}


def prepare_dynamo(settings: RuntimeSettings, state_dir: StateDir, more: Mapping[str, str]) -> None:
    """Call this before importing `dynamo`, which sets up its logging as it loads."""
    for name in [name for name in os.environ if name.startswith(("DYN_", "NATS_", "ETCD_"))]:
        if not os.environ[name].strip():  # it means unset, but Dynamo would read it as a value
            del os.environ[name]
    os.environ.update(exported(settings))
    for name, value in (dynamo_defaults(settings, state_dir) | dict(more)).items():
        os.environ.setdefault(name, value)
