"""Times a request of 8 tokens beside one with `n` of 128, and behind a prompt of 8,000 tokens.

    python -m tests.engines.builtin.fair_steps [--max-pause-ms 100] [--after-seconds 2 6 12]

The steps that it waits for include the one that is running when it arrives.
"""

import argparse
import asyncio
import time

from baton.contract import ChildProcessClient, Sampling, Tokens, assemble
from baton.runtime.hub import model_folder
from tests.support.engines import BuiltinKit, answer, request, running, until_idle, watch_batches
from tests.support.graphs import SMOL
from tests.support.paged import random_prompts


async def small_request(engine, batches, seed):
    asked = request(*random_prompts([12], engine.info.vocab_size, seed), 8)
    batches.clear()
    started = time.perf_counter()
    await answer(engine, asked)
    seconds, steps, token_steps = time.perf_counter() - started, 0, []
    for batch in batches:
        steps += len(batch.steps)
        own = [frame for frame in batch.frames if frame.request_id == asked.request_id]
        token_steps += [steps for frame in own if isinstance(frame, Tokens)]
    return f"{seconds:.2f} s, with its tokens in steps {token_steps[0]} to {token_steps[-1]}"


async def main(arguments):
    options = {"device": "auto", "num_blocks": None, "max_pause_ms": arguments.max_pause_ms}
    kit = BuiltinKit(model_folder(arguments.model), **options)
    async with running(kit.spec(), ChildProcessClient) as engine:
        batches = watch_batches(engine)
        short, long = random_prompts([12, 8000], engine.info.vocab_size)
        print(f"alone: {await small_request(engine, batches, 1)}")
        for name, large in {
            "beside 128 choices": request(short, 2000, Sampling(n=128, seed=0)),
            "behind 8,000 tokens": request(long, 1),
        }.items():
            stream = engine.submit(large)
            task, started = asyncio.create_task(assemble(stream)), time.monotonic()
            for after in arguments.after_seconds:
                await asyncio.sleep(started + after - time.monotonic())
                result = await small_request(engine, batches, f"{name} {after}")
                print(f"{name}, after {after:g} s: {result}{' (it had ended)' * task.done()}")
            stream.abort()
            await task
            await until_idle(engine)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--max-pause-ms", type=float)
    parser.add_argument("--after-seconds", type=float, nargs="+", default=[2, 6, 12])
    asyncio.run(main(parser.parse_args()))
