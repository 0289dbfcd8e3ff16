"""Asks Baton's workers for their tokenizer, since a served name need not name any files."""

import zlib
from typing import Any

import msgspec
from tokenizers import Tokenizer

from baton.bench.serving.client import OpenAIClient
from baton.errors import BatonError
from baton.runtime import gateway_link
from baton.runtime.route_check import ROUTE_CHECK

_MAX_BYTES = 2**28


async def served_tokenizer(client: OpenAIClient, model: str, is_chat: bool) -> Tokenizer | None:
    """None from any other server."""
    prompt: dict[str, Any] = {"prompt": "hi"}
    if is_chat:
        prompt = {"messages": [{"role": "user", "content": "hi"}]}
    nvext = {"annotations": [ROUTE_CHECK, gateway_link.TOKENIZER], "extra_fields": ["engine_data"]}
    body = {"model": model, "max_tokens": 1, "nvext": nvext} | prompt
    try:
        answer = msgspec.json.decode(await client.fetch(msgspec.json.encode(body)))
        sent = msgspec.convert(answer["nvext"]["engine_data"], gateway_link.PackedTokenizer)
        text = zlib.decompressobj().decompress(sent.packed, _MAX_BYTES).decode()
    except (BatonError, msgspec.MsgspecError, LookupError, TypeError, ValueError, zlib.error):
        return None
    try:
        return Tokenizer.from_str(text)
    except Exception:  # `tokenizers` raises no narrower type
        return None
