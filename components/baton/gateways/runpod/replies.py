"""The frontend's replies, as what a job yields. Pure."""

import json
from collections.abc import Sequence
from typing import Any

from baton.gateways.refusal import RefusalError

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
            raise RefusalError.from_reply(500, event.partition(b"data:")[2] or event)
    return b"".join(event + b"\n\n" for event in events).decode()


def as_tokens(chunks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A whole reply, or the latest chunks of a stream, in the shape of older workers."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    pieces: list[list[str]] = [[] for _ in range(1 + max((c["index"] for c in choices), default=0))]
    for choice in choices:
        if text := choice.get("text") or choice.get("delta", choice.get("message", {})).get(
            "content"
        ):
            pieces[choice["index"]].append(text)
    usage: dict[str, int] = next((c["usage"] for c in reversed(chunks) if c.get("usage")), {})
    return {
        "choices": [{"tokens": tokens} for tokens in pieces],
        "usage": {
            "input": usage.get("prompt_tokens", 0),
            "output": usage.get("completion_tokens", 0),
        },
    }
