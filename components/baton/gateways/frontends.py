"""A client of one or more frontends, which every door shares."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from baton.gateways.refusal import RefusalError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3
_SHUNNED_SECONDS = 2  # for this long after a failure, a frontend is tried last
_JSON = (("Content-Type", "application/json"),)


@dataclass
class _Frontend:
    url: str
    open_requests: int = 0
    last_used: float = 0
    failed_at: float | None = None

    def cost(self, now: float) -> tuple[bool, int, float]:
        is_shunned = self.failed_at is not None and now - self.failed_at < _SHUNNED_SECONDS
        return is_shunned, self.open_requests, self.last_used


class Frontends:
    """Create it inside the event loop. Leaving a request early, by any way, cancels it."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._frontends = [_Frontend(url) for url in urls]
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # An answer takes as long as it takes; the frontend watches for a silent worker.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, target: str, body: bytes = b"", headers: Iterable[tuple[str, str]] = ()
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The reply of the least busy frontend that answers. `target` is sent as it is written."""
        now = time.monotonic()
        for frontend in sorted(self._frontends, key=lambda each: each.cost(now)):
            frontend.open_requests += 1
            frontend.last_used = now
            try:
                if reply := await self._send(frontend, method, target, body, list(headers)):
                    async with reply:  # closes the connection unless the body was read to its end
                        yield reply
                    return
            except (aiohttp.ClientPayloadError, aiohttp.ClientOSError) as error:
                raise RefusalError(502, "the frontend broke off its answer") from error
            finally:
                frontend.open_requests -= 1
        raise RefusalError(503, "no frontend answers")

    async def call(self, path: str, body: object = None) -> Any:
        """The JSON reply to a POST, or to a GET if there is no body."""
        async with self._accepted(path, body) as reply:
            return msgspec.json.decode(await reply.read())

    @contextlib.asynccontextmanager
    async def events(self, path: str, body: object) -> AsyncIterator[AsyncIterator[list[Any]]]:
        """A stream's JSON chunks, as many at a time as have arrived. `body` must ask for one."""
        async with self.raw_events(path, body) as batches:
            yield _chunks(batches)

    @contextlib.asynccontextmanager
    async def raw_events(
        self, path: str, body: object
    ) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """The same as whole SSE events, each without the empty line that ends it."""
        async with self._accepted(path, body) as reply:
            yield _whole_events(reply.content)

    async def models(self) -> list[str]:
        """The names of the models that can serve now."""
        return [each["id"] for each in (await self.call("/v1/models"))["data"]]

    @contextlib.asynccontextmanager
    async def _accepted(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        async with self.request(method, path, data, _JSON) as reply:
            if reply.status != 200:
                raise RefusalError.from_reply(reply.status, await reply.read())
            yield reply

    async def _send(
        self,
        frontend: _Frontend,
        method: str,
        target: str,
        body: bytes,
        headers: list[tuple[str, str]],
    ) -> aiohttp.ClientResponse | None:
        """Until its headers come, a request has had no effect but load, so it may go elsewhere."""
        url = URL(frontend.url + target, encoded=True)
        try:
            reply = await self._session.request(
                method, url, data=body or None, headers=headers, allow_redirects=False
            )
        except (TimeoutError, aiohttp.ClientError) as error:
            if frontend.failed_at is None:
                logger.warning("The frontend at %s does not answer: %s", frontend.url, error)
            frontend.failed_at = time.monotonic()
            return None
        if frontend.failed_at is not None:
            logger.info("The frontend at %s answers again", frontend.url)
            frontend.failed_at = None
        return reply


async def _whole_events(content: aiohttp.StreamReader) -> AsyncIterator[list[bytes]]:
    rest = b""
    async for data in content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        if events:
            yield events


async def _chunks(batches: AsyncIterator[list[bytes]]) -> AsyncIterator[list[Any]]:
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
