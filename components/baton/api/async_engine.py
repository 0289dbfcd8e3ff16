"""The side of an `LLM` that lives on its event loop: one engine, and the requests it is given."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton.api.arguments import in_keywords
from baton.api.detokenizer import Answer
from baton.api.options import Call
from baton.concurrency import gather_or_cancel
from baton.contract import EngineClient, EngineSpec, InProcessClient, StartError, Tokens
from baton.errors import BatonError

Prompt = tuple[int, ...]


class Session:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self.client = client
        self._tokenizer = tokenizer
        self._serial_numbers = itertools.count()
        # A second batch waits in the engine, so that every step is full. The rest wait here.
        self._width = 2 * client.info.max_batch_size * client.info.data_parallel_size
        self._room = asyncio.Semaphore(self._width)

    async def answer_all(
        self, call: Call, prompts: Sequence[Prompt], emit: Callable[[tuple[int, str]], None]
    ) -> None:
        """Emit each prompt's position and its text, in the order in which they finish."""
        waiting = enumerate(prompts)

        async def take_turns() -> None:
            for position, prompt in waiting:
                pieces: list[str] = []
                await self.answer(call, prompt, pieces.append)
                emit((position, "".join(pieces)))

        await gather_or_cancel(take_turns() for _ in prompts[: self._width])

    async def answer(self, call: Call, prompt: Prompt, emit: Callable[[str], None]) -> None:
        answer = Answer(self._tokenizer, call, prompt)
        request = replace(call.request, request_id=str(next(self._serial_numbers)), prompt=prompt)
        async with self._room:
            stream = self.client.submit(request)
            try:
                async for frame in stream:
                    if isinstance(frame, Tokens):
                        if text := answer.add(frame.token_ids):
                            emit(text)
                    elif frame.reason in ("cancelled", "error"):
                        failure = frame.failure
                        cause = failure.message if failure else "the engine cancelled it"
                        raise BatonError(f"a request failed: {in_keywords(cause)}")
                    if answer.has_stopped:
                        break
            finally:
                stream.abort()
        if text := answer.rest():
            emit(text)


@contextlib.asynccontextmanager
async def open_session(spec: EngineSpec, tokenizer: Tokenizer) -> AsyncIterator[Session]:
    try:
        client = await InProcessClient.start(spec)
    except StartError as error:
        raise BatonError(in_keywords(str(error))) from None
    try:
        yield Session(client, tokenizer)
    finally:
        await client.close()
