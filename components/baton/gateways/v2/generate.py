"""Triton's /generate and /generate_stream."""

from typing import Any

import msgspec
from aiohttp import web

from baton.gateways.answerer import Answerer
from baton.gateways.bodies import Stream, json_reply
from baton.gateways.refusal import RefusalError
from baton.gateways.request_log import RequestLog
from baton.gateways.routes import COMPLETIONS
from baton.gateways.v2.generate_inputs import Inputs, completion_request, parse_inputs
from baton.gateways.v2.generate_outputs import ReplyBuilder

_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


class GenerateRoutes:
    """`name` is what the client called the model, and `model` is the frontend's name for it."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer

    async def generate(self, body: bytes, name: str, model: str) -> web.Response:
        inputs = parse_inputs(body)
        if inputs.stream:
            raise RefusalError(400, "/generate gives one reply; for a stream use /generate_stream")
        answer = await self._answerer.call(COMPLETIONS, _request(inputs, model))
        return json_reply(ReplyBuilder(inputs, name).reply(answer))

    async def generate_stream(
        self, request: web.Request, body: bytes, name: str, model: str
    ) -> web.StreamResponse:
        inputs = parse_inputs(body)
        fields, replies = _request(inputs, model), ReplyBuilder(inputs, name)
        if not inputs.stream:
            answer = await self._answerer.call(COMPLETIONS, fields)
            return web.Response(body=_event(replies.reply(answer)), headers=_STREAM_HEADERS)
        response = Stream(headers=_STREAM_HEADERS)
        try:
            async with self._answerer.events(COMPLETIONS, fields) as batches:
                async for chunks in batches:
                    events = [_event(replies.reply(chunk)) for chunk in chunks if chunk["choices"]]
                    await response.prepare(request)  # late, so that a refusal has its status
                    await response.write(b"".join(events))
        except RefusalError as refusal:
            if not response.prepared:
                raise
            RequestLog.current().note_refusal(refusal)
            await response.write(_event({"error": refusal.message}))
        return response


def _request(inputs: Inputs, model: str) -> dict[str, Any]:
    return completion_request(inputs, model) | {"bad_words": inputs.bad_words}


def _event(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
