"""Times an engine through the contract, scheduler and sampler included."""

import asyncio
import random
import statistics
import time
import uuid
from collections.abc import Sequence

from baton.arithmetic import ceil_div
from baton.bench.workloads.prompts import PromptGenerator
from baton.bench.workloads.workload import RequestSpec
from baton.contract import (
    EngineClient,
    OutputBatch,
    Request,
    Sampling,
    StepReport,
    Stopping,
    Tokens,
    assemble,
)
from baton.errors import BatonError

GREEDY = Sampling(temperature=0)
TOP_P = Sampling(temperature=0.8, top_p=0.9)

_ROUNDS = 3
_MAX_STEPS = 1024
_SPARE_STEPS = (4, 16, 64)
_SETTLING_STEPS = 4  # before a prompt joins the streams


class EngineTimer:
    def __init__(self, client: EngineClient, num_ranks: int = 1) -> None:
        self._client = client
        # A lone rank embeds the other ranks' tokens as zeros, which would all take the same
        # experts and spare a GPU much of its power.
        self._vocabulary = range(ceil_div(client.info.vocab_size, num_ranks))
        self._random = random.Random(0)
        self._arrivals: list[tuple[float, int]] = []  # when a batch came, and its tokens
        self._steps: list[StepReport] = []
        client.add_listener(self._note_arrival)

    def spare_tokens(self, batch: int, context: int, steps: int = 4 * _SETTLING_STEPS) -> int:
        """What the KV pool has left beside those streams. The scheduler keeps a block for each."""
        info, size = self._client.info, self._client.info.layout.block_size
        length = context + self._output_tokens(batch, context, steps) + _SPARE_STEPS[0]
        return ((info.num_blocks or 0) - batch * (ceil_div(length, size) + 1)) * size

    def _output_tokens(self, batch: int, context: int, steps: int) -> int:
        """Enough for the first stream to run `steps` steps after the last prompt's."""
        return 2 * batch * context // self._client.info.max_num_tokens + steps

    async def decode_step_ms(
        self, batch: int, context: int, steps: int, sampling: Sampling
    ) -> float:
        """The mean of `steps` steps in a row, from when every prompt has been computed."""
        output = self._output_tokens(batch, context, steps + 1)
        # The first requests get a head start while the others are sent, and more so on a busy host.
        for spare in _SPARE_STEPS:
            self._arrivals.clear()
            await self._run(self._random_requests([context] * batch, output + spare), sampling)
            times = [when for when, tokens in self._arrivals if tokens == batch][1 : steps + 2]
            if len(times) > steps:
                return (times[-1] - times[0]) / steps * 1e3
        raise BatonError(
            f"{batch} requests of {context} tokens did not run side by side; "
            "lower --batch or --context"
        )

    async def prompt_step_ms(self, tokens: int, streams: int, context: int) -> float:
        """The median time of a step that computes a whole prompt beside running streams."""
        times: list[float] = []
        steps = self._output_tokens(streams, context, 4 * _SETTLING_STEPS)
        while len(times) < _ROUNDS:
            self._steps.clear()
            if not streams:
                await self._run(self._random_requests([tokens], 1), GREEDY)
                times.append(sum(step.seconds for step in self._steps))
            elif seconds := await self._joined_step_seconds(tokens, streams, context, steps):
                times.append(seconds)
            elif steps * 2 <= _MAX_STEPS:
                steps *= 2
            else:
                raise BatonError(f"{tokens} tokens did not run beside {streams} streams")
        return statistics.median(times) * 1e3

    async def _joined_step_seconds(
        self, tokens: int, streams: int, context: int, steps: int
    ) -> float | None:
        """None if the streams ended before the prompt came."""
        prompt = self._random_requests([tokens], 1)
        requests = self._random_requests([context] * streams, steps)
        running = asyncio.create_task(self._run(requests, GREEDY))
        while not running.done() and len(self._steps_of(streams)) <= _SETTLING_STEPS:
            await asyncio.sleep(0.001)
        await asyncio.gather(running, self._run(prompt, GREEDY))
        joined = next((n for n, step in enumerate(self._steps) if step.batch_size > streams), None)
        if joined is None:
            return None
        # With overlap, the time to launch a step shows in the one before it.
        decode_seconds = statistics.median(step.seconds for step in self._steps_of(streams))
        return self._steps[joined].seconds + max(
            0, self._steps[joined - 1].seconds - decode_seconds
        )

    def _steps_of(self, batch: int) -> list[StepReport]:
        return [step for step in self._steps if step.batch_size == batch]

    async def prefill_rate(self, groups: Sequence[Sequence[int]]) -> float:
        """Prompt tokens a second. Each group of lengths is sent at once, after the last ends."""
        seconds = [await self._run(self._random_requests(lengths, 1), GREEDY) for lengths in groups]
        return sum(map(sum, groups)) / sum(seconds)

    async def generate_seconds(self, requests: Sequence[RequestSpec], prompt_seed: int) -> float:
        """From sending them all at once to the last token."""
        token_ids = PromptGenerator(prompt_seed).token_ids
        prompts = [(token_ids(request.prompt), request.output_tokens) for request in requests]
        return await self._run(prompts, GREEDY)

    def _random_requests(self, lengths: Sequence[int], output: int) -> list[tuple[list[int], int]]:
        # Random prompts share no prefix, so nothing comes from the cache.
        return [(self._random.choices(self._vocabulary, k=length), output) for length in lengths]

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
        self._steps += batch.steps
