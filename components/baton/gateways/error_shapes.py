"""A refusal as each protocol writes it. Pure."""

from typing import Any

import msgspec

from baton.gateways.refusal import RefusalError
from baton.gateways.routes import MESSAGES, RESPONSES
from baton.runtime.gateway_link import REFUSED_BY_PATTERN
from baton.runtime.openai_wire import END_EVENT

_INVALID = "invalid_request_error"
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "service_unavailable"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}


def error_body(path: str, refusal: RefusalError) -> dict[str, Any]:
    if path == "/v2" or path.startswith("/v2/"):
        return {"error": refusal.message}
    status = refusal.status
    if path.startswith(MESSAGES):
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else _INVALID)
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}
    error = {
        "message": refusal.message,
        "type": _OPENAI_TYPES.get(status, "server_error" if status >= 500 else _INVALID),
        "param": refusal.param,
        "code": refusal.code or status,
    }
    # The frontend writes its errors flat, and a program may read them so.
    flat = refusal.reply | {"message": refusal.message, "code": status}
    return (flat if "message" in refusal.reply else {}) | {"error": error}


def error_events(path: str, refusal: RefusalError) -> bytes:
    """The end of a stream that has begun."""
    if refusal.events:
        events = REFUSED_BY_PATTERN.sub("", refusal.events.decode(errors="replace"))
        return events.encode() + END_EVENT
    body = {"error": error_body(path, refusal)["error"]}
    if path not in (MESSAGES, RESPONSES):
        return b"data: " + msgspec.json.encode(body) + b"\n\n" + END_EVENT
    if path == RESPONSES:
        body |= {"code": "server_error", "message": refusal.message, "param": None}
    return (
        b"event: error\ndata: "
        + msgspec.json.encode({"type": "error"} | body)
        + b"\n\n"
        + END_EVENT
    )
