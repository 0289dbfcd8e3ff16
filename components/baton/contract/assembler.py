"""Whole responses from frames, for callers that do not stream."""

from collections import defaultdict

from baton.contract.messages import (
    ChoiceFinish,
    End,
    EndReason,
    Failure,
    Logprobs,
    Record,
    Ticket,
    Tokens,
)
from baton.contract.routing import Stream


class Choice(Record, frozen=True):
    index: int
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish: ChoiceFinish | None  # None if the request ended before this choice did
    prompt_logprobs: tuple[Logprobs, ...] | None = None

    @property
    def stop_reason(self) -> int | None:
        """The stop token that ended the choice, if one did."""
        return self.token_ids[-1] if self.finish == "stop" and self.token_ids else None


class Response(Record, frozen=True):
    request_id: str
    choices: tuple[Choice, ...]
    reason: EndReason
    cached_tokens: int
    failure: Failure | None
    ticket: Ticket | None
    added_tokens: int = 0  # as in `Tokens`; a ticket has the whole length instead


async def assemble(stream: Stream) -> Response:
    """Read a stream to its end. Cancelling the caller aborts the request."""
    by_choice: defaultdict[int, list[Tokens]] = defaultdict(list)
    cached_tokens = added_tokens = 0
    try:
        while not isinstance(frame := await anext(stream), End):
            by_choice[frame.choice].append(frame)
            cached_tokens, added_tokens = frame.cached_tokens, frame.added_tokens
    finally:
        stream.abort()
    if frame.ticket is not None:
        cached_tokens = frame.ticket.cached_tokens
    choices = tuple(_join(index, by_choice[index]) for index in sorted(by_choice))
    return Response(
        frame.request_id,
        choices,
        frame.reason,
        cached_tokens,
        frame.failure,
        frame.ticket,
        added_tokens,
    )


def _join(index: int, frames: list[Tokens]) -> Choice:
    return Choice(
        index,
        tuple(token_id for frame in frames for token_id in frame.token_ids),
        tuple(entry for frame in frames for entry in frame.logprobs or ()),
        frames[-1].finish,
        frames[0].prompt_logprobs,
    )
