"""Joins a client that speaks HTTP/2 straight to the frontend, since aiohttp cannot read it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import cast
from urllib.parse import urlsplit

from baton.runtime.lifecycle import first_of

_PREFACE = b"PRI "  # no HTTP/1 request has this method
_PIECE = 2**16


class Http2Tunnels:
    def __init__(self, frontend_url: str, on_start: Callable[[], None]) -> None:
        """`on_start` is called in each tunnel's own task."""
        self.sockets = 0  # of the tunnels, and of the clients that have yet to send a byte
        self._frontend = urlsplit(frontend_url)
        self._on_start = on_start

    def accept(self, http1: Callable[[], asyncio.Protocol]) -> asyncio.Protocol:
        """The protocol for a new connection, which hands it on once its first bytes have come."""

        def tunnel() -> asyncio.Protocol:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._join)

        return _Switch(self, http1, tunnel)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._on_start()
        self.sockets += 2
        try:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                address = self._frontend.hostname, self._frontend.port
                replies, requests = await asyncio.open_connection(*address)
                with contextlib.closing(requests):
                    await first_of(_copy(reader, requests), _copy(replies, writer))
        finally:
            self.sockets -= 2


class _Switch(asyncio.Protocol):
    def __init__(
        self,
        tunnels: Http2Tunnels,
        http1: Callable[[], asyncio.Protocol],
        http2: Callable[[], asyncio.Protocol],
    ) -> None:
        self._tunnels = tunnels
        self._http1 = http1
        self._http2 = http2
        self._first_bytes = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._tunnels.sockets += 1

    def connection_lost(self, _: Exception | None) -> None:
        self._tunnels.sockets -= 1

    def data_received(self, data: bytes) -> None:
        self._first_bytes += data
        if len(self._first_bytes) < len(_PREFACE):
            return
        self._tunnels.sockets -= 1
        protocol = self._http2() if self._first_bytes.startswith(_PREFACE) else self._http1()
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(self._first_bytes)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # uvloop raises RuntimeError for a write to a connection that has just closed.
    with contextlib.suppress(OSError, RuntimeError):
        while piece := await reader.read(_PIECE):
            writer.write(piece)
            await writer.drain()
