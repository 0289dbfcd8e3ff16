"""An answer from the frontend's stream, with the prompt's data moved into each chunk."""

import dataclasses
from collections.abc import AsyncIterator

import msgspec

from baton.gateways.chunks.mender import Mender, mended
from baton.gateways.frontend_client import json_chunks
from baton.gateways.prompts.chunks import Chunk, ChunkMender, join_chunks
from baton.gateways.prompts.requests import PromptRequest
from baton.gateways.refusal import RefusalError
from baton.gateways.retries.retrier import Answer
from baton.runtime.openai_wire import split_events


def with_prompt_data(answer: Answer, asked: PromptRequest) -> Answer:
    mender = ChunkMender(asked)

    def mend_in_place(chunk: Chunk) -> None:
        chunk |= mender.mend(chunk)

    async def whole() -> AsyncIterator[bytes]:
        batches = json_chunks(split_events(piece)[0] async for piece in answer.pieces)
        chunks = [mender.mend(chunk) async for batch in batches for chunk in batch]
        if not chunks or chunks[-1]["choices"] or not chunks[-1].get("usage"):
            raise RefusalError(502, "the frontend broke off its answer")
        yield msgspec.json.encode(join_chunks(chunks))

    if asked.stream:
        return mended(answer, [Mender(b'"choices"', mend_in_place)])
    headers = [(name, value) for name, value in answer.headers if name.lower() != "content-type"]
    headers.append(("Content-Type", "application/json"))
    return dataclasses.replace(answer, headers=headers, is_stream=False, pieces=whole())
