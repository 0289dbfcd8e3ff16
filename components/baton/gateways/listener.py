"""The gateway's port, which takes only as many connections as there are descriptors for."""

import asyncio
import ssl
from typing import cast

from aiohttp import web

from baton.errors import BatonError
from baton.gateways.settings import GatewaySettings
from baton.runtime.descriptors import RESERVED, raw_refusal, request_capacity

_BACKLOG = 4096


class _Refusal(asyncio.Protocol):
    def __init__(self, reply: bytes) -> None:
        self._reply = reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._reply)
        transport.close()


async def listen(
    server: web.Server, settings: GatewaySettings, tls: ssl.SSLContext | None, limit: int
) -> asyncio.Server:
    """`limit` is that on open files, which the connections to the frontends share."""
    most = max(1, limit - RESERVED - request_capacity(limit))

    def accept() -> asyncio.BaseProtocol:
        return server() if len(server.connections) < most else _Refusal(raw_refusal(limit))

    try:
        return await asyncio.get_running_loop().create_server(
            accept, settings.host, settings.port, ssl=tls, backlog=_BACKLOG
        )
    except OSError as error:
        raise BatonError(f"cannot listen at {settings.url()}: {error.strerror}") from None
