"""A frontend's stream, in pieces that hold whole events, up to its first error."""

import re
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from baton.gateways.refusal import RefusalError
from baton.runtime.openai_wire import parse_event, split_events

_MAY_FAIL = b'"error"'
# Before it fails a stream of /v1/responses, the frontend closes its items as if they were done.
_CLOSING = re.compile(rb"event: response\.[\w.]+\.done\n")
_ANTHROPIC_STATUSES = {"overloaded_error": 503, "invalid_request_error": 400}


async def pieces_until_error(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Most pieces pass unread. An error event is raised, with the events that belong to it."""
    unfinished, closing = bytearray(), b""
    while piece := await content.readany():
        if unfinished or not piece.endswith(b"\n\n"):
            searched = max(0, len(unfinished) - 1)
            unfinished += piece
            if (end := unfinished.rfind(b"\n\n", searched)) < 0:
                continue
            piece = bytes(unfinished[: end + 2])
            del unfinished[: end + 2]
        if not (closing or _MAY_FAIL in piece or b".done\n" in piece):
            yield piece
            continue
        good = bytearray()
        for event in split_events(piece)[0]:
            closing += event + b"\n\n"
            if failure := _failure(event):
                if good:
                    yield bytes(good)
                failure.events = closing
                raise failure
            if not _CLOSING.match(event):
                good, closing = good + closing, b""
        if good:
            yield bytes(good)
    if closing or unfinished:
        yield closing + unfinished


def _failure(event: bytes) -> RefusalError | None:
    name, data, _ = parse_event(event)
    if _MAY_FAIL not in data or not data.startswith(b"{"):
        return RefusalError.from_reply(500, data or event) if name == b"error" else None
    chunk = msgspec.json.decode(data)
    if not (error := chunk.get("response", chunk).get("error")):
        return None
    status = _ANTHROPIC_STATUSES.get(error.get("type", ""), 500) if isinstance(error, dict) else 500
    return RefusalError.from_reply(status, msgspec.json.encode({"error": error}))
