"""Passes /v1/* to a frontend, and each piece of its answer back as it comes."""

from aiohttp import ClientResponse, web
from multidict import CIMultiDictProxy

from baton.gateways.bodies import Stream, read_body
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
_NEVER_FORWARDED = _HOP_BY_HOP | {
    *("host", "expect", "content-length", "content-encoding"),
    *("authorization", "proxy-authorization", "x-api-key"),
    "x-dynamo-request-id",  # with an id of its choice, a request could pass for a migrated one
}


class Proxy:
    def __init__(self, settings: GatewaySettings, frontends: FrontendClient) -> None:
        self._frontends = frontends
        self._limit = settings.max_body_bytes
        self._may_pin = settings.allow_worker_pinning
        self._dropped = _NEVER_FORWARDED if self._may_pin else _NEVER_FORWARDED | PINNING_HEADERS

    async def forward(self, request: web.Request) -> web.StreamResponse:
        target = request.rel_url.raw_path_qs
        if not is_under_v1(target):
            raise web.HTTPNotFound
        body = await read_body(request, self._limit)
        body = body if self._may_pin else unpinned(body)
        if asked := prompt_request(request.rel_url.raw_path, body):
            body = asked.body
        headers = _without(request.headers, self._dropped)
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
