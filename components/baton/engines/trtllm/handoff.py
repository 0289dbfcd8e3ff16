"""TensorRT-LLM's `DisaggregatedParams` as a ticket's `engine_state`, and back."""

import secrets
from typing import Any

import msgspec

from baton.contract import FirstToken, Request
from baton.engines.trtllm.library import Library

_FIRST_SHARED_ID = 2**40  # smaller ids are an engine's own
# The ticket itself has the logprobs. The rest are tensors, or mean nothing to decode.
_NOT_CARRIED = {
    "request_type",
    "first_gen_log_probs",
    "first_gen_logits",
    "multimodal_embedding_handles",
}


class Handoff(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The blocks that a prefill engine holds for one request.

    Only a pull frees them early, and a pull has to name the prompt: prefill looks its blocks up by
    their tokens, and decode caches them under those. So the prompt travels too, for `Release`.
    """

    key: str
    issuer: str
    prompt: tuple[int, ...]
    cache_salt: str | None
    params: dict[str, Any]


def context_params(library: Library) -> Any:
    keywords = {}
    if "disagg_request_id" in library.handoff_fields:
        # Random, because the library's own generator repeats itself across workers.
        keywords["disagg_request_id"] = _FIRST_SHARED_ID + secrets.randbits(62)
    return library.DisaggregatedParams(request_type="context_only", **keywords)


def generation_params(library: Library, handoff: Handoff, first: FirstToken | None = None) -> Any:
    keywords = {
        name: value for name, value in handoff.params.items() if name in library.handoff_fields
    }
    if first is not None and first.logprobs is not None:
        pairs = ((first.token_id, first.logprobs.chosen), *first.logprobs.top)
        keywords["first_gen_log_probs"] = [
            {token: library.Logprob(value) for token, value in pairs}
        ]
    return library.DisaggregatedParams(request_type="generation_only", **keywords)


def pack(library: Library, params: Any, request: Request, issuer: str) -> bytes:
    values = {name: getattr(params, name) for name in library.handoff_fields - _NOT_CARRIED}
    carried = {name: value for name, value in values.items() if value is not None}
    handoff = Handoff(secrets.token_hex(8), issuer, request.prompt, request.cache_salt, carried)
    return msgspec.msgpack.encode(handoff)


def unpack(engine_state: bytes) -> Handoff | None:
    try:
        return msgspec.msgpack.decode(engine_state, type=Handoff)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
