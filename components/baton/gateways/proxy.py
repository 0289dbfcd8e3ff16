"""Passes a request to a frontend, and each piece of its answer back as it comes."""

from collections.abc import Iterable

from aiohttp import ClientResponse, web

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import COMPRESSIONS, Stream, content_coding, read_body, read_open_body
from baton.gateways.error_shapes import error_events
from baton.gateways.fields.structure import check_structure
from baton.gateways.frontend_client import FrontendClient, Headers
from baton.gateways.refusal import RefusalError
from baton.gateways.request_filter import PINNING_HEADERS, is_under_v1, unpinned
from baton.gateways.request_log import RequestLog
from baton.gateways.routes import GENERATING
from baton.gateways.settings import GatewaySettings

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_REWRITTEN = _HOP_BY_HOP | {"content-length"}
# A frontend that logs JSON takes `request-id` for the request's own id, and a proxy may repeat one.
_NEVER_FORWARDED = _HOP_BY_HOP | {"expect", "content-length", "request-id"}
_GUARDED = _NEVER_FORWARDED | {
    *("host", "content-encoding", "authorization", "proxy-authorization", "x-api-key"),
    "x-dynamo-request-id",  # with an id of its choice, a request could pass for a migrated one
}


class Proxy:
    def __init__(
        self, settings: GatewaySettings, frontends: FrontendClient, answerer: Answerer
    ) -> None:
        self._frontends = frontends
        self._answerer = answerer
        self._limit = settings.max_body_bytes
        self._may_pin = settings.allow_worker_pinning
        self._admit = self._admit_open if settings.open else self._admit_guarded

    async def forward(self, request: web.Request) -> web.StreamResponse:
        body, dropped = await self._admit(request)
        headers = _without(request.headers.items(), dropped)
        if request.method == "POST" and request.rel_url.raw_path in GENERATING:
            return await self._answer(request, body, headers)
        check_structure(body)
        target, response = request.rel_url.raw_path_qs, Stream()
        try:
            async with self._frontends.request(request.method, target, body, headers) as reply:
                response.set_status(reply.status)
                response.headers.extend(_without(reply.headers.items(), _HOP_BY_HOP))
                await _relay(reply, request, response)
        except RefusalError as refusal:
            if not response.prepared:
                raise
            RequestLog.current().note_refusal(refusal)
            if request.transport:  # a proper end would make half an answer look whole
                request.transport.close()
        return response

    async def _answer(
        self, request: web.Request, body: bytes, headers: Headers
    ) -> web.StreamResponse:
        response, log = Stream(), RequestLog.current()
        try:
            async with self._answerer.answer(request.rel_url.raw_path_qs, body, headers) as answer:
                kept = _without(answer.headers, _REWRITTEN)
                if not answer.is_stream:
                    log.note_answer(whole := await answer.read())
                    return web.Response(body=whole, headers=kept)
                response.headers.extend(kept)
                async for piece in answer.pieces:
                    if not response.prepared:  # late, so that a refusal has its status
                        log.note_answer(piece)
                        await response.prepare(request)
                    await response.write(piece)
        except RefusalError as refusal:
            if not response.prepared:
                raise
            log.note_refusal(refusal)
            await response.write(error_events(request.rel_url.raw_path, refusal))
        return response

    async def _admit_open(self, request: web.Request) -> tuple[bytes, frozenset[str]]:
        """The body to pass on, and the headers to leave out."""
        coding = {"content-encoding"} if content_coding(request) in COMPRESSIONS else set()
        return await read_open_body(request, self._limit), _NEVER_FORWARDED | coding

    async def _admit_guarded(self, request: web.Request) -> tuple[bytes, frozenset[str]]:
        if not is_under_v1(request.rel_url.raw_path_qs):
            raise web.HTTPNotFound
        check_structure(body := await read_body(request, self._limit))
        return (body, _GUARDED) if self._may_pin else (unpinned(body), _GUARDED | PINNING_HEADERS)


async def _relay(reply: ClientResponse, request: web.Request, response: web.StreamResponse) -> None:
    first = b""
    if reply.status >= 400:
        first = await reply.content.readany()
        RequestLog.current().note_refusal(RefusalError.from_reply(reply.status, first))
    await response.prepare(request)
    if first:
        await response.write(first)
    while piece := await reply.content.readany():
        await response.write(piece)


def _without(headers: Iterable[tuple[str, str]], dropped: frozenset[str]) -> Headers:
    # Text that is not UTF-8 arrives with surrogates, which could not be sent on.
    return [
        (name, value)
        for name, value in headers
        if name.lower() not in dropped and value.replace("\t", "").isprintable()
    ]
