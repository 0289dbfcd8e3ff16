"""Answers a client from the frontend's stream, with each chunk mended."""

import msgspec
from aiohttp import ClientResponse, web

from baton.gateways.bodies import json_reply
from baton.gateways.frontend_client import json_chunks, whole_events
from baton.gateways.prompts.chunks import ChunkMender, join_chunks
from baton.gateways.prompts.requests import PromptRequest
from baton.gateways.refusal import RefusalError

_CHUNK = b"data: {"


async def whole_reply(asked: PromptRequest, reply: ClientResponse) -> web.Response:
    mender = ChunkMender(asked)
    batches = json_chunks(whole_events(reply.content))
    chunks = [mender.mend(chunk) async for batch in batches for chunk in batch]
    if not chunks or chunks[-1]["choices"] or not chunks[-1].get("usage"):
        raise RefusalError(502, "the frontend broke off its answer")
    return json_reply(join_chunks(chunks))


async def stream_reply(
    asked: PromptRequest, reply: ClientResponse, request: web.Request, response: web.StreamResponse
) -> None:
    mender = ChunkMender(asked)

    def mended(event: bytes) -> bytes:
        chunk = msgspec.json.decode(event[len(_CHUNK) - 1 :]) if event.startswith(_CHUNK) else {}
        return b"data: " + msgspec.json.encode(mender.mend(chunk)) if "choices" in chunk else event

    async for events in whole_events(reply.content):
        piece = b"".join(mended(event) + b"\n\n" for event in events)
        await response.prepare(request)  # late, so that a refusal has its status
        await response.write(piece)
