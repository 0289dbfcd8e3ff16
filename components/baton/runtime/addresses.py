"""Listening addresses, and the URLs by which this host reaches them."""

import errno
import socket

from baton.errors import BatonError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reachable(host: str) -> str:
    """An address to connect to, for a server that listens on `host`."""
    return _WILDCARDS.get(host, host)


def check_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BatonError(
                f"port {port} on {host} is already in use; "
                "stop what listens there, or choose another with --port"
            ) from None
        raise BatonError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
