"""Finds the requests that ask about their prompt, and rewrites them for the frontend. Pure."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from baton.gateways.routes import CHAT, COMPLETIONS
from baton.runtime.prompt_data import ECHO, PROMPT_LOGPROBS

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Nvext(msgspec.Struct):
    annotations: list[str] | None = None
    extra_fields: list[str] | None = None


class _Chat(msgspec.Struct):
    prompt_logprobs: _Count | None = None
    stream: bool | None = None
    nvext: _Nvext | None = None


class _Completion(_Chat):
    echo: bool | None = None
    logprobs: _Count | None = None
    max_tokens: int | None = None
    n: int | None = None
    return_tokens_as_token_ids: bool | None = None


@dataclass(frozen=True)
class PromptRequest:
    """The `body` for the frontend, and what the client had asked for."""

    body: bytes
    is_chat: bool
    stream: bool
    prompt_logprobs: int | None
    wants_engine_data: bool
    echo: bool = False
    logprobs: int | None = None
    generates: bool = True
    n: int = 1
    texts: tuple[str, ...] = ()  # the prompts, unless they are token ids
    tokens_as_ids: bool = False

    @property
    def needs_mending(self) -> bool:
        """The frontend itself puts prompt logprobs into a chat answer that is not streamed."""
        return self.stream or not self.is_chat


def prompt_request(path: str, body: bytes) -> PromptRequest | None:
    """None for any other request, and for a malformed one, whose fault the frontend will name."""
    if path not in (CHAT, COMPLETIONS) or not (b'"echo"' in body or b'"prompt_logprobs"' in body):
        return None
    try:
        if path == CHAT:
            return _chat(body, msgspec.json.decode(body, type=_Chat))
        return _completion(body, msgspec.json.decode(body, type=_Completion))
    except (ValueError, RecursionError):
        return None


def _chat(body: bytes, asked: _Chat) -> PromptRequest | None:
    if asked.prompt_logprobs is None or _is_rewritten(asked):
        return None
    fields = _fields(body)
    _extend_nvext(fields, "annotations", PROMPT_LOGPROBS)
    if asked.stream:
        _extend_nvext(fields, "extra_fields", "engine_data")
    return PromptRequest(
        msgspec.json.encode(fields),
        is_chat=True,
        stream=bool(asked.stream),
        prompt_logprobs=asked.prompt_logprobs,
        wants_engine_data=_wants_engine_data(asked),
    )


def _completion(body: bytes, asked: _Completion) -> PromptRequest | None:
    if (not asked.echo and asked.prompt_logprobs is None) or _is_rewritten(asked):
        return None
    fields = _fields(body)
    _extend_nvext(fields, "annotations", PROMPT_LOGPROBS)
    _extend_nvext(fields, "extra_fields", "engine_data")
    if asked.echo:
        del fields["echo"]
        _extend_nvext(fields, "annotations", ECHO)
        if asked.logprobs is not None:
            fields["prompt_logprobs"] = max(asked.logprobs, asked.prompt_logprobs or 0)
    if asked.max_tokens == 0:  # the frontend refuses it, so one token is drawn and left out
        fields["max_tokens"] = 1
    if not asked.stream:  # a whole answer would keep the `engine_data` of only one prompt
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return PromptRequest(
        msgspec.json.encode(fields),
        is_chat=False,
        stream=bool(asked.stream),
        prompt_logprobs=asked.prompt_logprobs,
        wants_engine_data=_wants_engine_data(asked),
        echo=bool(asked.echo),
        logprobs=asked.logprobs,
        generates=asked.max_tokens != 0,
        n=asked.n or 1,
        texts=_texts(fields.get("prompt", b"")),
        tokens_as_ids=bool(asked.return_tokens_as_token_ids),
    )


def _fields(body: bytes) -> dict[str, Any]:
    """All but `nvext` stay as they were written."""
    fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    return fields | {"nvext": msgspec.json.decode(fields.get("nvext", b"null")) or {}}


def _extend_nvext(fields: dict[str, Any], name: str, item: str) -> None:
    fields["nvext"][name] = [*(fields["nvext"].get(name) or ()), item]


def _is_rewritten(asked: _Chat) -> bool:
    """Another gateway stands before this one, and will mend the answer itself."""
    return asked.nvext is not None and PROMPT_LOGPROBS in (asked.nvext.annotations or ())


def _wants_engine_data(asked: _Chat) -> bool:
    return asked.nvext is not None and "engine_data" in (asked.nvext.extra_fields or ())


def _texts(prompt: bytes) -> tuple[str, ...]:
    try:
        texts = msgspec.json.decode(prompt, type=str | tuple[str, ...])
    except ValueError:
        return ()
    return (texts,) if isinstance(texts, str) else tuple(texts)
