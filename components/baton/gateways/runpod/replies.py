"""The frontend's replies, as what a job yields. Pure."""

import json
from collections.abc import Sequence
from typing import Any

from baton.gateways.refusal import RefusalError
from baton.runtime.openai_wire import parse_event

_ERROR_EVENTS = (b"event: error", b'data: {"error"')


class _ErrorObject(dict[str, object]):
    """The SDK sends `str` of an error to the platform, where a plain dict would not be JSON."""

    def __str__(self) -> str:
        return json.dumps(self)


def failure(error: RefusalError) -> dict[str, object]:
    kind = "invalid_request_error" if error.status < 500 else "worker_error"
    return {"error": _ErrorObject(message=error.message, type=kind, code=error.status)}


def event_text(events: Sequence[bytes]) -> str:
    """Whole server-sent events. One that reports an error fails the job."""
    for event in events:
        if event.startswith(_ERROR_EVENTS):
            raise RefusalError.from_reply(500, parse_event(event).data or event)
    return b"".join(event + b"\n\n" for event in events).decode()


def as_tokens(chunks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A whole reply, or the latest chunks of a stream, in the shape of older workers."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    last_index = max((choice["index"] for choice in choices), default=0)
    pieces: list[list[str]] = [[] for _ in range(last_index + 1)]
    for choice in choices:
        message = choice.get("delta", choice.get("message", {}))
        if text := choice.get("text") or message.get("content"):
            pieces[choice["index"]].append(text)
    usages = [chunk["usage"] for chunk in chunks if chunk.get("usage")]
    usage = usages[-1] if usages else {}
    return {
        "choices": [{"tokens": tokens} for tokens in pieces],
        "usage": {
            "input": usage.get("prompt_tokens", 0),
            "output": usage.get("completion_tokens", 0),
        },
    }
