"""Listening addresses, and the URLs by which this host reaches them."""

import asyncio
import errno
import socket
from urllib.parse import quote

from baton.errors import BatonError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CONNECT_SECONDS = 2


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(host: str, port: int) -> str:
    return f"http://{host_and_port(host, port)}"


def reachable(host: str) -> str:
    """An address to connect to, for a server that listens on `host`."""
    return _WILDCARDS.get(host, host)


def model_ready_path(model: str) -> str:
    # Dynamo drops one slash from the start of the name, which may be a path.
    return f"/v1/models//{quote(model, safe='')}/ready"


async def accepts(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_SECONDS)
    except OSError:
        return False
    writer.close()
    return True


def check_free(host: str, port: int, setting: str = "--port") -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BatonError(
                f"port {port} on {host} is already in use; "
                f"stop what listens there, or choose another with {setting}"
            ) from None
        raise BatonError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
