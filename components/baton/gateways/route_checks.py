"""Asks the frontend what it makes of a prompt, with a request that no engine sees."""

from typing import Any

import msgspec

from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Retrier
from baton.gateways.routes import RESPONSES
from baton.runtime.openai_wire import split_events
from baton.runtime.route_check import ROUTE_CHECK

_TOKEN_IDS = "token_ids"
_COUNTED = (
    *("model", "messages", "input", "system", "instructions"),
    *("tools", "tool_choice", "thinking", "reasoning"),
)


async def prompt_token_ids(retrier: Retrier, path: str, body: dict[str, object]) -> list[int]:
    """Of a chat or a completion."""
    check = {"max_tokens": 1, "stream": True, "nvext": {"annotations": [_TOKEN_IDS, ROUTE_CHECK]}}
    for event in split_events(await retrier.post(path, body | check))[0]:
        if event.startswith(f"event: {_TOKEN_IDS}".encode()):
            listed = event[event.index(b"[") : event.rindex(b"]") + 1]
            return msgspec.json.decode(listed, type=list[int])
    raise RefusalError(501, "this needs a frontend whose `nvext` extensions are enabled")


async def count_input_tokens(retrier: Retrier, path: str, body: dict[str, Any]) -> int:
    """Of a request of /v1/messages or /v1/responses."""
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    check = {limit: 1, "nvext": {"annotations": [ROUTE_CHECK]}}
    prompt = {name: body[name] for name in _COUNTED if name in body}
    usage = msgspec.json.decode(await retrier.post(path, prompt | check))["usage"]
    return int(usage["input_tokens"])
