"""Applies corrections to those pieces of an answer that can need them. Pure."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from baton.gateways.retries.retrier import Answer
from baton.runtime.openai_wire import split_events

Chunk = dict[str, Any]

_CHUNK = b"data: {"


class Mender(NamedTuple):
    sign: bytes  # a chunk without these bytes passes unread
    mend: Callable[[Chunk], object]  # in place


def mended(answer: Answer, menders: Sequence[Mender]) -> Answer:
    def mend(text: bytes) -> bytes:
        if not (needed := [mender for mender in menders if mender.sign in text]):
            return text
        chunk = msgspec.json.decode(text)
        for mender in needed if "choices" in chunk else ():
            mender.mend(chunk)
        return msgspec.json.encode(chunk)

    def mend_event(event: bytes) -> bytes:
        is_chunk = event.startswith(_CHUNK)
        return (b"data: " + mend(event[len(_CHUNK) - 1 :]) if is_chunk else event) + b"\n\n"

    async def pieces() -> AsyncIterator[bytes]:
        async for piece in answer.pieces:
            if not answer.is_stream:
                yield mend(piece)
            elif any(mender.sign in piece for mender in menders):
                yield b"".join(map(mend_event, split_events(piece)[0]))
            else:
                yield piece

    return dataclasses.replace(answer, pieces=pieces()) if menders else answer
