"""One HTTP exchange with a process of the deployment."""

import http.client
import socket
import ssl
from collections.abc import Mapping
from urllib.parse import urlsplit

_CONNECT_SECONDS = 5
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}


def fetch(
    url: str,
    seconds: float | None,
    body: str | None = None,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
) -> tuple[int, str]:
    """The status and the text. Not by urllib, which would go through the user's HTTP proxy.

    With no `seconds` it waits for as long as the other host is there.
    """
    address, timeout = urlsplit(url), seconds or _CONNECT_SECONDS
    connection = (
        http.client.HTTPSConnection(address.netloc, timeout=timeout, context=tls)
        if tls
        else http.client.HTTPConnection(address.netloc, timeout=timeout)
    )
    try:
        if seconds is None:
            connection.connect()
            _wait_while_alive(connection.sock)
        connection.request("GET" if body is None else "POST", address.path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()


def _wait_while_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
