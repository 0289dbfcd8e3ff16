"""Reads the frontend's server-sent events."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from baton.gateways.refusal import RefusalError

_KEEP_ALIVE = b":"  # the comment that a frontend sends while a stream has no token


async def whole_events(content: aiohttp.StreamReader) -> AsyncIterator[list[bytes]]:
    rest = b""
    async for data in content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        if events := [each for each in events if each != _KEEP_ALIVE]:
            yield events


async def json_chunks(batches: AsyncIterator[list[bytes]]) -> AsyncIterator[list[Any]]:
    async for events in batches:
        chunks: list[Any] = []
        for event in events:
            data = next((line[5:] for line in event.split(b"\n") if line[:5] == b"data:"), b"")
            chunk = msgspec.json.decode(data) if data.lstrip().startswith(b"{") else {}
            if "error" in chunk or event.startswith(b"event: error"):
                if chunks:
                    yield chunks
                raise RefusalError.from_reply(500, data or event)
            if chunk:
                chunks.append(chunk)
        if chunks:
            yield chunks
