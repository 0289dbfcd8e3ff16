"""Reads the text and logprobs of an OpenAI answer that was not streamed. Pure."""

import msgspec

from baton.bench.serving.stream import FAILED_FINISHES, Usage, error_message


class Answer(msgspec.Struct, frozen=True):
    text: str = ""
    logprobs: tuple[float, ...] = ()  # of the chosen tokens; empty if the server gave none
    # The next three are the server's own counts, or None if it gave none.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None


class _TokenLogprob(msgspec.Struct):
    logprob: float | None = None


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None  # of a completion
    content: list[_TokenLogprob] | None = None  # of a chat, and of llama.cpp's completions


class _Message(msgspec.Struct):
    reasoning_content: str | None = None
    reasoning: str | None = None
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Message = msgspec.field(default_factory=_Message)
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: Usage | None = None


def read_answer(body: bytes) -> Answer:
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except (ValueError, RecursionError):
        return Answer(error=f"not an OpenAI answer: {error_message(body)}")
    if len(reply.choices) != 1:
        return Answer(error=f"the answer has {len(reply.choices)} choices, and not one")
    choice, usage = reply.choices[0], reply.usage or Usage()
    if choice.finish_reason in FAILED_FINISHES:
        return Answer(error=f"the finish reason is {choice.finish_reason!r}")
    message, details = choice.message, usage.prompt_tokens_details
    parts = (choice.text, message.reasoning_content or message.reasoning, message.content)
    text, logprobs = "".join(filter(None, parts)), _chosen(choice.logprobs or _Logprobs())
    if not text and not logprobs:
        return Answer(error="the answer holds no token")
    cached_tokens = details.cached_tokens if details else None
    return Answer(text, logprobs, usage.prompt_tokens, usage.completion_tokens, cached_tokens)


def _chosen(logprobs: _Logprobs) -> tuple[float, ...]:
    """A list with a null in it counts as none, since two nulls say nothing about two numbers."""
    values = logprobs.token_logprobs or [token.logprob for token in logprobs.content or ()]
    numbers = tuple(value for value in values if value is not None)
    return numbers if len(numbers) == len(values) else ()
