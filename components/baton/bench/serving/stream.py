"""Reads the server-sent events of an OpenAI answer into an outcome. Pure."""

from typing import Any

import msgspec

from baton.bench.report.outcome import Outcome
from baton.runtime.openai_wire import Event, parse_event, split_events

_MAX_EVENT_BYTES = 2**24
_MAX_MESSAGE = 300
FAILED_FINISHES = ("error", "abort", "cancelled")


class StreamError(Exception):
    """The answer is not whole."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and any(msgspec.structs.astuple(delta))))


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None
    nvext: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class StreamReader:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._rest = b""
        self._finished = False
        self._counted = 0
        self.num_events = 0  # with data, which a keep-alive comment lacks

    def feed(self, data: bytes, now: float) -> None:
        events, self._rest = split_events(self._rest + data)
        for event in events:
            self._dispatch(parse_event(event), now)
        if len(self._rest) > _MAX_EVENT_BYTES:
            raise StreamError("the server sent an event of over 16 MiB")

    def close(self, now: float) -> None:
        self.feed(b"\n\n", now)
        outcome = self._outcome
        if not self._finished:
            raise StreamError("the stream ended without a finish reason")
        if not outcome.chunks:
            if not outcome.output_tokens:
                raise StreamError("the answer holds no token")
            outcome.chunks.append((now, outcome.output_tokens))  # none of them had any text

    def _dispatch(self, event: Event, now: float) -> None:
        data = event.data
        if event.name == b"error":  # the cause may come as a comment
            raise StreamError(f"in mid-stream: {error_message(data or event.comment)}")
        if not data or data == b"[DONE]":
            return
        self.num_events += 1
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            raise StreamError(f"not an OpenAI chunk: {error_message(data)}") from None
        if chunk.error or chunk.object == "error":
            raise StreamError(f"in mid-stream: {error_message(data)}")
        if chunk.nvext:
            self._outcome.nvext = (self._outcome.nvext or {}) | chunk.nvext
        if chunk.usage:
            self._note_usage(chunk.usage)
        if chunk.choices:
            self._note_choice(chunk.choices[0], chunk.usage, now)

    def _note_usage(self, usage: Usage) -> None:
        outcome = self._outcome
        outcome.input_tokens, outcome.output_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _note_choice(self, choice: _Choice, usage: Usage | None, now: float) -> None:
        if choice.finish_reason in FAILED_FINISHES:
            raise StreamError(f"in mid-stream: the finish reason is {choice.finish_reason!r}")
        tokens = int(choice.has_text)
        # Usage in every chunk gives this one's exact size. Usage only in the last chunk does not.
        if usage and usage.completion_tokens and (self._counted or not self._outcome.chunks):
            tokens = usage.completion_tokens - self._counted
            self._counted = max(self._counted, usage.completion_tokens)
        if tokens > 0:
            self._outcome.chunks.append((now, tokens))
        if choice.finish_reason:
            self._finished = True


def error_message(body: bytes) -> str:
    """One printable line from an error's body, whatever its form."""
    text = body.decode(errors="replace")
    try:
        error = msgspec.json.decode(body)
        error = error.get("error") or error
        text = str(error["message"] if isinstance(error, dict) else error)
        if isinstance(error, dict) and error.get("details"):
            text += f" {msgspec.json.encode(error['details']).decode()}"
    except (ValueError, RecursionError, AttributeError, KeyError):
        pass
    words = "".join(char if char.isprintable() else " " for char in text).split()
    return " ".join(words)[:_MAX_MESSAGE]
