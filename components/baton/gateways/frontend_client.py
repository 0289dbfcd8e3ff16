"""A client of one or more frontends, which all of the gateway's protocols share."""

import asyncio
import contextlib
import io
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from baton.contract.background import Tasks
from baton.gateways.refusal import FrontendLostError, RefusalError
from baton.gateways.request_log import note_reply_headers, with_request_id
from baton.runtime.descriptors import out_of_room, request_capacity
from baton.runtime.openai_wire import model_names, parse_event, split_events

logger = logging.getLogger(__name__)

Headers = Sequence[tuple[str, str]]

_CONNECT_SECONDS = 3
_LIST_SECONDS = 10  # for the list of models, on which the health routes wait
_LARGE_BODY = 2**20  # aiohttp wants a larger one as a file, to send it in pieces
_PROBE_SECONDS = 0.5
_NOT_SERVING = (404, 503)  # what a frontend says while it starts or drains, among other times
_MODELS = "/v1/models"
_PROBES = (_MODELS, "/health", "/live", "/metrics")
_KEEP_ALIVE = b":"  # the comment that a frontend sends while a stream has no token
JSON_HEADERS = (("Content-Type", "application/json"),)


@dataclass
class _Frontend:
    url: str
    open_requests: int = 0
    last_used: float = 0
    watcher: asyncio.Future[None] | None = None  # set while it is down, so it is tried last

    def cost(self) -> tuple[bool, int, float]:
        return self.watcher is not None, self.open_requests, self.last_used


class FrontendClient:
    """Create it inside the event loop. Leaving a request early, by any way, cancels it."""

    def __init__(self, urls: Sequence[str], file_limit: int | None = None) -> None:
        """With a limit on open files, it refuses the requests that would not fit in that."""
        self._file_limit = file_limit
        self._watchers = Tasks(lambda error: logger.error("A probe failed", exc_info=error))
        self._frontends = [_Frontend(url) for url in urls]
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # An answer has no time limit here, since the frontend detects a silent worker.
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
        watchers = [frontend.watcher for frontend in self._frontends if frontend.watcher]
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        await self._session.close()

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, target: str, body: bytes = b"", headers: Headers = ()
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The reply of the least busy frontend that answers. `target` is sent as it is written."""
        if self._file_limit and target not in _PROBES:  # a full gateway is still healthy
            open_requests = sum(frontend.open_requests for frontend in self._frontends)
            if open_requests >= request_capacity(self._file_limit):
                refusal = RefusalError(503, out_of_room(self._file_limit))
                refusal.headers.append(("Retry-After", "1"))
                raise refusal
        headers = with_request_id(headers)
        candidates = sorted(self._frontends, key=_Frontend.cost)
        for frontend in candidates:
            frontend.open_requests += 1
            frontend.last_used = time.monotonic()
            try:
                reply = await self._send(frontend, method, target, body, headers)
                if reply is None:
                    continue
                async with reply:  # closes the connection unless the body was read to its end
                    has_other = frontend is not candidates[-1]
                    is_suspect = reply.status in _NOT_SERVING or target == _MODELS
                    if has_other and is_suspect and not await self._serves(frontend):
                        self._mark_down(frontend, "it lists no model")
                        continue
                    note_reply_headers(reply.headers)
                    yield reply
                    return
            except (aiohttp.ClientPayloadError, aiohttp.ClientOSError) as error:
                raise FrontendLostError(502, "the frontend broke off its answer") from error
            finally:
                frontend.open_requests -= 1
        raise FrontendLostError(503, "no frontend answers")

    async def call(self, path: str, body: object = None) -> Any:
        """The JSON reply to a POST, or to a GET if there is no body."""
        async with self._accepted(path, body) as reply:
            return msgspec.json.decode(await reply.read())

    @contextlib.asynccontextmanager
    async def events(self, path: str, body: object) -> AsyncIterator[AsyncIterator[list[Any]]]:
        """A stream's JSON chunks, as many at a time as have arrived. `body` must ask for one."""
        async with self.raw_events(path, body) as batches:
            yield json_chunks(batches)

    @contextlib.asynccontextmanager
    async def raw_events(
        self, path: str, body: object
    ) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """The same as whole SSE events, each without the empty line that ends it."""
        async with self._accepted(path, body) as reply:
            yield whole_events(reply.content)

    async def models(self) -> list[str]:
        """The names of the models that can serve now."""
        async with self._accepted(_MODELS, None) as reply:
            return model_names(await reply.read())

    @contextlib.asynccontextmanager
    async def _accepted(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        async with self.request(method, path, data, JSON_HEADERS) as reply:
            if reply.status != 200:
                raise RefusalError.from_reply(reply.status, await reply.read())
            yield reply

    async def _send(
        self, frontend: _Frontend, method: str, target: str, body: bytes, headers: Headers
    ) -> aiohttp.ClientResponse | None:
        """Until its headers come, a request has had no effect but load, so it may go elsewhere."""
        url = URL(frontend.url + target, encoded=True)
        data = io.BytesIO(body) if len(body) > _LARGE_BODY else body or None
        try:
            async with asyncio.timeout(_LIST_SECONDS if target == _MODELS else None):
                return await self._session.request(
                    method, url, data=data, headers=headers, allow_redirects=False
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            self._mark_down(frontend, str(error) or f"no answer in {_LIST_SECONDS} s")
            return None

    def _mark_down(self, frontend: _Frontend, reason: str) -> None:
        if frontend.watcher is None:
            logger.warning("The frontend at %s does not serve: %s", frontend.url, reason)
            frontend.watcher = self._watchers.spawn(self._wait_until_up(frontend))

    async def _wait_until_up(self, frontend: _Frontend) -> None:
        try:
            while not await self._serves(frontend):
                await asyncio.sleep(_PROBE_SECONDS)
        finally:
            frontend.watcher = None
        logger.info("The frontend at %s serves", frontend.url)

    async def _serves(self, frontend: _Frontend) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with (
                asyncio.timeout(_CONNECT_SECONDS),
                self._session.get(frontend.url + _MODELS, allow_redirects=False) as reply,
            ):
                return reply.status == 200 and bool(model_names(await reply.read()))
        return False


async def whole_events(content: aiohttp.StreamReader) -> AsyncIterator[list[bytes]]:
    pieces: list[bytes] = []
    async for data in content.iter_any():
        pieces.append(data)
        if b"\n" not in data:  # an event may have megabytes, which must not be searched each time
            continue
        events, rest = split_events(b"".join(pieces))
        pieces = [rest]
        if events := [event for event in events if event != _KEEP_ALIVE]:
            yield events


async def json_chunks(batches: AsyncIterator[list[bytes]]) -> AsyncIterator[list[Any]]:
    async for events in batches:
        chunks: list[Any] = []
        for event in events:
            name, data, _ = parse_event(event)
            chunk = msgspec.json.decode(data) if data.startswith(b"{") else {}
            if "error" in chunk or name == b"error":
                if chunks:
                    yield chunks
                raise RefusalError.from_reply(500, data or event)
            if chunk:
                chunks.append(chunk)
        if chunks:
            yield chunks
