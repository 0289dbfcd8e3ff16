"""Finds the requests that ask about their prompt, and rewrites them for the frontend. Pure."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from baton.gateways.fields.body import Fields
from baton.gateways.fields.prompt_tokens import prompt_texts
from baton.gateways.routes import CHAT, COMPLETIONS
from baton.runtime.prompt_data import ECHO, PROMPT_LOGPROBS

_Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class PromptRequest:
    """What the client had asked for."""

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


def prompt_request(path: str, fields: Fields) -> PromptRequest | None:
    """None for any other request, which stays as it is."""
    if path not in (CHAT, COMPLETIONS):
        return None
    count = fields.get("prompt_logprobs", _Count | None)
    echo = path == COMPLETIONS and bool(fields.get("echo", bool | None))
    # With the annotation, another gateway stands before this one, and will mend the answer itself.
    if (count is None and not echo) or PROMPT_LOGPROBS in fields.nvext("annotations"):
        return None
    stream = bool(fields.get("stream", bool | None))
    wants_engine_data = "engine_data" in fields.nvext("extra_fields")
    fields.extend_nvext("annotations", PROMPT_LOGPROBS)
    if stream or path == COMPLETIONS:
        fields.extend_nvext("extra_fields", "engine_data")
    if path == CHAT:
        return PromptRequest(True, stream, count, wants_engine_data)
    asked = PromptRequest(
        False,
        stream,
        count,
        wants_engine_data,
        echo=echo,
        logprobs=fields.get("logprobs", _Count | None),
        generates=fields.get("max_tokens", int | None) != 0,
        n=fields.get("n", int | None) or 1,
        texts=prompt_texts(fields),
        tokens_as_ids=bool(fields.get("return_tokens_as_token_ids")),
    )
    _rewrite_completion(fields, asked)
    return asked


def _rewrite_completion(fields: Fields, asked: PromptRequest) -> None:
    if asked.echo:
        fields.drop("echo")
        fields.extend_nvext("annotations", ECHO)
        if asked.logprobs is not None:
            fields.set("prompt_logprobs", max(asked.logprobs, asked.prompt_logprobs or 0))
    if not asked.generates:  # the frontend refuses it, so one token is drawn and left out
        fields.set("max_tokens", 1)
    if not asked.stream:  # a whole answer would keep the `engine_data` of only one prompt
        fields.set("stream", True)
        fields.set("stream_options", {"include_usage": True})
