"""Listening addresses, and the URLs by which this host reaches them."""

import asyncio
import contextlib
import errno
import secrets
import socket
from collections.abc import Iterator
from urllib.parse import quote

from baton.errors import BatonError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CONNECT_SECONDS = 2
# Linux hands higher ports to any socket that asks for none, such as those of a starting worker.
_UNASSIGNED_PORTS = range(10_000, 30_000)
_PORT_TRIES = 100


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


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port for a server that starts later, and may start again.

    While this socket is bound, Linux gives the port to nobody who asks for any free one. A server
    that names it can still listen there, since both allow reuse and this one does not listen.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("127.0.0.1", 0))
        except OSError as error:
            raise BatonError(f"found no free port on 127.0.0.1: {error.strerror}") from None
        yield holder.getsockname()[1]


def free_port() -> int:
    """A loopback port that stays free until a process that is yet to start listens on it."""
    for _ in range(_PORT_TRIES):
        port = secrets.choice(_UNASSIGNED_PORTS)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise BatonError(f"found no free port on 127.0.0.1 in {_PORT_TRIES} tries")
