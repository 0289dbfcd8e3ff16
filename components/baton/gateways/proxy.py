"""Passes a request to a frontend, and each piece of its answer back as it comes."""

from aiohttp import ClientResponse, web
from multidict import CIMultiDictProxy

from baton.gateways.bodies import COMPRESSIONS, Stream, content_coding, read_as_sent, read_body
from baton.gateways.frontend_client import FrontendClient, Headers
from baton.gateways.prompts.replies import stream_reply, whole_reply
from baton.gateways.prompts.requests import prompt_request
from baton.gateways.refusal import RefusalError
from baton.gateways.request_filter import PINNING_HEADERS, is_under_v1, unpinned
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
_NEVER_FORWARDED = _HOP_BY_HOP | {"expect", "content-length"}
_GUARDED = _NEVER_FORWARDED | {
    *("host", "content-encoding", "authorization", "proxy-authorization", "x-api-key"),
    "x-dynamo-request-id",  # with an id of its choice, a request could pass for a migrated one
}


class Proxy:
    def __init__(self, settings: GatewaySettings, frontends: FrontendClient) -> None:
        self._frontends = frontends
        self._limit = settings.max_body_bytes
        self._may_pin = settings.allow_worker_pinning
        self._admit = self._admit_open if settings.open else self._admit_guarded

    async def forward(self, request: web.Request) -> web.StreamResponse:
        target = request.rel_url.raw_path_qs
        body, dropped = await self._admit(request)
        if asked := prompt_request(request.rel_url.raw_path, body):
            body = asked.body
        headers = _without(request.headers, dropped)
        response = Stream()
        try:
            async with self._frontends.request(request.method, target, body, headers) as reply:
                response.set_status(reply.status)
                response.headers.extend(_without(reply.headers, _HOP_BY_HOP))
                if asked is None or not asked.needs_mending or reply.status != 200:
                    await _relay(reply, request, response)
                elif asked.stream:
                    await stream_reply(asked, reply, request, response)
                else:
                    return await whole_reply(asked, reply)
        except RefusalError:
            if not response.prepared:
                raise
            if request.transport:  # a proper end would make half an answer look whole
                request.transport.close()
        return response

    async def _admit_open(self, request: web.Request) -> tuple[bytes, frozenset[str]]:
        """The body to pass on, and the headers to leave out."""
        if content_coding(request) in COMPRESSIONS:
            return await read_body(request, self._limit), _NEVER_FORWARDED | {"content-encoding"}
        # The frontend ignores any other coding, and some clients put a charset there.
        return await read_as_sent(request, self._limit), _NEVER_FORWARDED

    async def _admit_guarded(self, request: web.Request) -> tuple[bytes, frozenset[str]]:
        if not is_under_v1(request.rel_url.raw_path_qs):
            raise web.HTTPNotFound
        body = await read_body(request, self._limit)
        return (body, _GUARDED) if self._may_pin else (unpinned(body), _GUARDED | PINNING_HEADERS)


async def _relay(reply: ClientResponse, request: web.Request, response: web.StreamResponse) -> None:
    await response.prepare(request)
    while piece := await reply.content.readany():
        await response.write(piece)


def _without(headers: CIMultiDictProxy[str], dropped: frozenset[str]) -> Headers:
    # Text that is not UTF-8 arrives with surrogates, which could not be sent on.
    return [
        (name, value)
        for name, value in headers.items()
        if name.lower() not in dropped and value.replace("\t", "").isprintable()
    ]
