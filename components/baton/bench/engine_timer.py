"""Times an engine through the contract, scheduler and sampler included."""

import asyncio
import random
import time
import uuid
from collections.abc import Sequence

from baton.bench.prompts import PromptWriter
from baton.bench.workload import Call
from baton.contract import EngineClient, OutputBatch, Request, Sampling, Stopping, Tokens, assemble
from baton.errors import BatonError

GREEDY = Sampling(temperature=0)
TOP_P = Sampling(temperature=0.8, top_p=0.9)


class EngineTimer:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._random = random.Random(0)
        self._arrivals: list[tuple[float, int]] = []  # when a batch came, and its tokens
        client.add_listener(self._note_arrival)

    async def decode_step_ms(
        self, batch: int, context: int, steps: int, sampling: Sampling
    ) -> float:
        """The mean of `steps` steps in a row, from when every prompt has been computed."""
        lead_in = 2 * batch * context // self._client.info.max_num_tokens + 4
        self._arrivals.clear()
        await self._run(self._random_requests([context] * batch, lead_in + steps + 1), sampling)
        times = [when for when, tokens in self._arrivals if tokens == batch][1 : steps + 2]
        if len(times) <= steps:
            raise BatonError(
                f"{batch} requests of {context} tokens did not run side by side; "
                "lower --batch or --context"
            )
        return (times[-1] - times[0]) / steps * 1e3

    async def prefill_rate(self, groups: Sequence[Sequence[int]]) -> float:
        """Prompt tokens a second. Each group of lengths is sent at once, after the last ends."""
        seconds = [await self._run(self._random_requests(each, 1), GREEDY) for each in groups]
        return sum(map(sum, groups)) / sum(seconds)

    async def generate_seconds(self, calls: Sequence[Call], writer: PromptWriter) -> float:
        """From sending them all at once to the last token."""
        requests = [(writer.token_ids(call.prompt), call.output_tokens) for call in calls]
        return await self._run(requests, GREEDY)

    def _random_requests(self, lengths: Sequence[int], output: int) -> list[tuple[list[int], int]]:
        # Random prompts share no prefix, so nothing comes from the cache.
        vocabulary = range(self._client.info.vocab_size)
        return [(self._random.choices(vocabulary, k=length), output) for length in lengths]

    async def _run(self, requests: Sequence[tuple[list[int], int]], sampling: Sampling) -> float:
        started = time.perf_counter()
        streams = [
            self._client.submit(Request(uuid.uuid4().hex, tuple(ids), sampling, Stopping(output)))
            for ids, output in requests
        ]
        for response in await asyncio.gather(*map(assemble, streams)):
            if response.failure is not None:
                raise BatonError(response.failure.message)
        return time.perf_counter() - started

    def _note_arrival(self, batch: OutputBatch) -> None:
        tokens = sum(isinstance(frame, Tokens) for frame in batch.frames)
        self._arrivals.append((time.perf_counter(), tokens))
