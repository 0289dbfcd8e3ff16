"""The side of an `LLM` that lives on its event loop: one engine, and the requests it is given."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import replace
from tokenizers import Tokenizer

from baton.api.arguments import in_keywords
from baton.api.detokenizer import IncrementalDetokenizer
from baton.api.options import CallOptions
from baton.concurrency import gather_or_cancel
from baton.contract import ChildProcessClient, EngineClient, InProcessClient, StartError, Tokens
from baton.errors import BatonError
from baton.settings.resolve import ResolvedWorker

Prompt = tuple[int, ...]


class AsyncEngine:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self.client = client
        self._tokenizer = tokenizer
        self._serial_numbers = itertools.count()
        # A second batch waits in the engine, so that every step is full. The rest wait here.
        self._max_open = 2 * client.info.max_batch_size * client.info.data_parallel_size
        self._open_slots = asyncio.Semaphore(self._max_open)

    async def generate_all(
        self,
        options: CallOptions,
        prompts: Sequence[Prompt],
        emit: Callable[[tuple[int, str]], None],
    ) -> None:
        """Emit each prompt's position and its text, in the order in which they finish."""
        waiting = enumerate(prompts)

        async def work_through_prompts() -> None:
            for position, prompt in waiting:
                pieces: list[str] = []
                await self.generate(options, prompt, pieces.append)
                emit((position, "".join(pieces)))

        await gather_or_cancel(work_through_prompts() for _ in prompts[: self._max_open])

    async def generate(
        self, options: CallOptions, prompt: Prompt, emit: Callable[[str], None]
    ) -> None:
        detokenizer = IncrementalDetokenizer(self._tokenizer, options, prompt)
        request = replace(
            options.request, request_id=str(next(self._serial_numbers)), prompt=prompt
        )
        async with self._open_slots:
            stream = self.client.submit(request)
            try:
                async for frame in stream:
                    if isinstance(frame, Tokens):
                        if text := detokenizer.add(frame.token_ids):
                            emit(text)
                    elif frame.reason in ("cancelled", "error"):
                        failure = frame.failure
                        cause = failure.message if failure else "the engine cancelled it"
                        raise BatonError(f"a request failed: {in_keywords(cause)}")
                    if detokenizer.has_stopped:
                        break
            finally:
                stream.abort()
        if text := detokenizer.flush():
            emit(text)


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
