"""What the built-in engine reports of each step, for Dynamo's planner."""

import asyncio

from baton.contract import StepLoad, assemble
from tests.support.engines import BuiltinKit, answer, request, running, watch_batches


def loads(batches):
    return [step.load for batch in batches for step in batch.steps]


async def test_chunks_cached_prefixes_and_answers_are_told_apart(tiny_model):
    spec = BuiltinKit(tiny_model).spec(block_size=8, max_num_tokens=16, max_batch_size=4)
    async with running(spec) as client:
        batches = watch_batches(client)
        await answer(client, request(range(100, 130), probe=True))
        for _ in range(2):
            await answer(client, request(range(10, 27), max_tokens=2))
    last_token, decode = StepLoad(1, 1, 16), StepLoad(decode_requests=1, decode_kv_tokens=17)
    assert loads(batches) == [StepLoad(1, 16, 0), last_token, decode, last_token, decode]


async def test_a_request_that_waits_is_queued_prefill(tiny_model):
    async with running(BuiltinKit(tiny_model).spec(max_batch_size=1)) as client:
        batches = watch_batches(client)
        streams = [client.submit(request(range(10, 10 + n), max_tokens=200)) for n in (5, 7)]
        await asyncio.gather(*map(assemble, streams))
    queued = {(load.queued_prefill_requests, load.queued_prefill_tokens) for load in loads(batches)}
    assert queued == {(1, 7), (0, 0)}
