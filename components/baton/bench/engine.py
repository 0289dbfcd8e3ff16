"""Times the built-in engine through the contract, scheduler and sampler included.

python -m baton.bench.engine --shape llama-3.1-8b
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from baton.bench.shapes import SHAPES, write_shape
from baton.contract import (
    ChildProcessClient,
    EngineClient,
    EngineSpec,
    OutputBatch,
    Request,
    Sampling,
    StartError,
    Stopping,
    Tokens,
    assemble,
)

GREEDY = Sampling(temperature=0)
TOP_P = Sampling(temperature=0.8, top_p=0.9)


class BenchError(Exception):
    """The engine could not run a measurement as it is defined."""


class EngineBench:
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
        await self._run([context] * batch, lead_in + steps + 1, sampling)
        times = [when for when, tokens in self._arrivals if tokens == batch][1 : steps + 2]
        if len(times) <= steps:
            raise BenchError(f"{batch} requests of {context} tokens did not run side by side")
        return (times[-1] - times[0]) / steps * 1e3

    async def prefill_rate(self, groups: Sequence[Sequence[int]]) -> float:
        """Prompt tokens a second. Each group of lengths is sent at once, after the last ends."""
        seconds = sum([await self._run(lengths, 1, GREEDY) for lengths in groups])
        return sum(map(sum, groups)) / seconds

    async def _run(self, lengths: Sequence[int], max_tokens: int, sampling: Sampling) -> float:
        # Random prompts share no prefix, so nothing comes from the cache.
        vocabulary = range(self._client.info.vocab_size)
        prompts = [tuple(self._random.choices(vocabulary, k=length)) for length in lengths]
        started = time.perf_counter()
        streams = [
            self._client.submit(Request(uuid.uuid4().hex, prompt, sampling, Stopping(max_tokens)))
            for prompt in prompts
        ]
        for response in await asyncio.gather(*map(assemble, streams)):
            if response.failure is not None:
                raise BenchError(response.failure.message)
        return time.perf_counter() - started

    def _note_arrival(self, batch: OutputBatch) -> None:
        tokens = sum(isinstance(frame, Tokens) for frame in batch.frames)
        self._arrivals.append((time.perf_counter(), tokens))


async def _measure(arguments: argparse.Namespace, model: str) -> None:
    options = {
        "model": model,
        "load_format": "dummy" if arguments.shape else "auto",
        "dtype": arguments.dtype,
        "max_batch_size": max(arguments.batch),
        "handoff": False,
    }
    spec = EngineSpec("baton.engines.builtin.factory:create", options)
    client = await ChildProcessClient.start(spec)
    try:
        bench, context = EngineBench(client), arguments.context
        print(f"{arguments.shape or model}, {client.info.layout.dtype}, {client.info.device}")
        for batch in arguments.batch:
            for name, sampling in (("greedy", GREEDY), ("top-p", TOP_P)):
                step = await bench.decode_step_ms(batch, context, arguments.steps, sampling)
                print(f"decode step, context {context}, batch {batch}, {name}: {step:.2f} ms")
        low, high = arguments.prompt_tokens
        generator = random.Random(1)
        lengths = [generator.randint(low, high) for _ in range(arguments.prompts)]
        for name, groups in (("at once", [lengths]), ("one by one", [[n] for n in lengths])):
            rate = await bench.prefill_rate(groups)
            print(
                f"prefill, {len(lengths)} prompts of {low} to {high}, {name}: {rate:,.0f} tokens/s"
            )
    finally:
        await client.close()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m baton.bench.engine", description="Time the engine.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a Hugging Face name or a folder")
    source.add_argument("--shape", choices=SHAPES, help="a model's shape, with random weights")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--batch", type=_positive, nargs="+", default=[1, 16, 64])
    parser.add_argument("--context", type=_positive, default=1024, help="tokens before decoding")
    parser.add_argument("--steps", type=_positive, default=64, help="decode steps to average")
    parser.add_argument("--prompts", type=_positive, default=48, help="prompts to prefill")
    parser.add_argument(
        "--prompt-tokens", type=_positive, nargs=2, default=[500, 4000], metavar=("LOW", "HIGH")
    )
    arguments = parser.parse_args(argv)
    arguments.prompt_tokens.sort()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shape:
            write_shape(arguments.shape, Path(folder))
        try:
            asyncio.run(_measure(arguments, arguments.model or folder))
        except (StartError, BenchError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
