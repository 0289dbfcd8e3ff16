"""The gateway's port, which takes only as many connections as there are descriptors for."""

import asyncio
import contextlib
import functools
import socket
import ssl
from typing import cast

from aiohttp import web

from baton.errors import BatonError
from baton.gateways.http2 import Http2Tunnels
from baton.gateways.settings import GatewaySettings
from baton.runtime.descriptors import RESERVED, raw_refusal, request_capacity

_BACKLOG = 4096
_LINGER_SECONDS = 1
_MAX_LINGERING = RESERVED // 2


class _Refusal(asyncio.Protocol):
    """It discards the request, since a client that cannot finish sending never reads the reply."""

    def __init__(self, reply: bytes, lingering: dict[asyncio.Transport, None]) -> None:
        """`lingering` has the open connections of all refusals, with the oldest first."""
        self._reply = reply
        self._lingering = lingering

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.abort)
        self._transport.write(self._reply)
        if self._transport.can_write_eof():  # TLS cannot
            with contextlib.suppress(OSError):  # the client has reset the connection
                self._transport.write_eof()
        self._lingering[self._transport] = None
        if len(self._lingering) > _MAX_LINGERING:
            oldest = next(iter(self._lingering))
            del self._lingering[oldest]
            oldest.close()

    def connection_lost(self, _: Exception | None) -> None:
        self._timer.cancel()
        self._lingering.pop(self._transport, None)


async def listen(
    server: web.Server,
    settings: GatewaySettings,
    tls: ssl.SSLContext | None,
    limit: int,
    tunnels: Http2Tunnels | None,
) -> asyncio.Server:
    """`limit` is that on open files, which the connections to the frontends share."""
    most = max(1, limit - RESERVED - request_capacity(limit))
    refusal = functools.partial(_Refusal, raw_refusal(limit), dict[asyncio.Transport, None]())

    def accept() -> asyncio.BaseProtocol:
        if len(server.connections) + (tunnels.sockets if tunnels else 0) >= most:
            return refusal()
        return tunnels.accept(server) if tunnels else server()

    is_ipv6 = ":" in settings.host
    try:
        listening = socket.create_server(
            (settings.host, settings.port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=settings.open and settings.host == "::",  # as a frontend listens there
        )
        return await asyncio.get_running_loop().create_server(
            accept, sock=listening, ssl=tls, backlog=_BACKLOG
        )
    except OSError as error:
        raise BatonError(f"cannot listen at {settings.url()}: {error.strerror}") from None
