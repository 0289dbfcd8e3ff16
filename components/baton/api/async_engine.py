"""The side of an `LLM` that lives on its event loop: one engine, and the requests it is given."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton.api.arguments import in_keywords
from baton.api.detokenizer import IncrementalDetokenizer
from baton.api.options import CallOptions
from baton.api.samples import Sample, SampleBuilder, split_choices
from baton.api.scoring import read_scores
from baton.api.update_gate import UpdateGate
from baton.concurrency import gather_or_cancel
from baton.contract import (
    ChildProcessClient,
    EngineClient,
    InProcessClient,
    Request,
    StartError,
    Stream,
    Tokens,
    WeightsUpdated,
)
from baton.errors import BatonError
from baton.settings.resolve import ResolvedWorker

Prompt = tuple[int, ...]
Item = TypeVar("Item")
Answer = TypeVar("Answer")


class AsyncEngine:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self.client = client
        self._tokenizer = tokenizer
        self._serial_numbers = itertools.count()
        # A second batch waits in the engine, so that every step is full. The rest wait here.
        self._max_open = 2 * client.info.max_batch_size * client.info.data_parallel_size
        self._open_slots = asyncio.Semaphore(self._max_open)
        self._gate = UpdateGate()

    async def answer_all(
        self,
        answer: Callable[[Item], Awaitable[Answer]],
        items: Sequence[Item],
        emit: Callable[[tuple[int, Answer]], None],
    ) -> None:
        """Emit each item's position and its answer, in the order in which they finish."""
        waiting = enumerate(items)

        async def work_through_items() -> None:
            for position, item in waiting:
                emit((position, await answer(item)))

        async with self._gate.call():
            await gather_or_cancel(work_through_items() for _ in items[: self._max_open])

    async def stream(
        self, options: CallOptions, prompt: Prompt, emit: Callable[[str], None]
    ) -> None:
        async with self._gate.call():
            await self._generate(options, prompt, emit)

    async def update_weights(self, folder: str, emit: Callable[[WeightsUpdated], None]) -> None:
        async with self._gate.update():
            emit(await self.client.update_weights(folder))

    async def text(self, options: CallOptions, prompt: Prompt) -> str:
        pieces: list[str] = []
        await self._generate(options, prompt, pieces.append)
        return "".join(pieces)

    async def samples(self, options: CallOptions, count: int, prompt: Prompt) -> list[Sample]:
        samples: list[Sample] = []
        for sampling in split_choices(options.request.sampling, count):
            choices = [SampleBuilder(self._tokenizer, options, prompt) for _ in range(sampling.n)]
            request = replace(options.request, prompt=prompt, sampling=sampling)
            async with self._frames(request) as frames:
                async for frame in frames:
                    choices[frame.choice].add(frame)
                    if all(choice.finish_reason for choice in choices):
                        break
            samples += (choice.build() for choice in choices)
        return samples

    async def scores(self, request: Request) -> list[float]:
        """For a request that `scoring_request` has made."""
        async with self._frames(request) as frames:
            return read_scores([frame async for frame in frames])

    async def _generate(
        self, options: CallOptions, prompt: Prompt, emit: Callable[[str], None]
    ) -> None:
        detokenizer = IncrementalDetokenizer(self._tokenizer, options, prompt)
        async with self._frames(replace(options.request, prompt=prompt)) as frames:
            async for frame in frames:
                if text := detokenizer.add(frame.token_ids):
                    emit(text)
                if detokenizer.has_stopped:
                    break
        if text := detokenizer.flush():
            emit(text)

    @contextlib.asynccontextmanager
    async def _frames(self, request: Request) -> AsyncIterator[AsyncIterator[Tokens]]:
        """Leaving the block ends the request."""
        request = replace(request, request_id=str(next(self._serial_numbers)))
        async with self._open_slots:
            stream = self.client.submit(request)
            try:
                async with contextlib.aclosing(_tokens(stream)) as frames:
                    yield frames
            finally:
                stream.abort()


async def _tokens(stream: Stream) -> AsyncGenerator[Tokens, None]:
    async for frame in stream:
        if isinstance(frame, Tokens):
            yield frame
        elif frame.reason in ("cancelled", "error"):
            cause = frame.failure.message if frame.failure else "the engine cancelled it"
            raise BatonError(f"a request failed: {in_keywords(cause)}")


@contextlib.asynccontextmanager
async def open_engine(worker: ResolvedWorker, tokenizer: Tokenizer) -> AsyncIterator[AsyncEngine]:
    # Several built-in ranks take the default group of `torch.distributed`, once in a process.
    needs_process = worker.engine == "builtin" and worker.settings.tensor_parallel_size > 1
    client_type = ChildProcessClient if needs_process else InProcessClient
    try:
        client = await client_type.start(worker.spec)
    except StartError as error:
        raise BatonError(in_keywords(str(error))) from None
    try:
        yield AsyncEngine(client, tokenizer)
    finally:
        await client.close()
