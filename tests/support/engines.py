"""Engine kits, which say how to start an engine for a test, and helpers to drive one."""

import asyncio
import contextlib
import uuid

from msgspec.structs import replace

from baton.contract import EngineSpec, InProcessClient, Request, Sampling, Stopping, assemble

GREEDY = Sampling(temperature=0)


class BuiltinKit:
    """Every kit has `spec(role, **limits)` for a model folder.

    The limits are block_size, num_blocks, max_batch_size, max_num_tokens and max_seq_len. This kit
    also takes the other `BuiltinOptions`.
    """

    def __init__(self, folder, **options):
        self._options = {"model": str(folder), "device": "cpu", "num_blocks": 256} | options

    def spec(self, role="aggregated", **limits):
        options = self._options | {"handoff": role != "aggregated"} | limits
        return EngineSpec("baton.engines.builtin.factory:create", options)


@contextlib.asynccontextmanager
async def running(spec, client_type=InProcessClient):
    client = await client_type.start(spec)
    try:
        yield client
    finally:
        await client.close()


def request(prompt, max_tokens=8, sampling=GREEDY, *, stop=(), min_tokens=0, **fields):
    stopping = Stopping(max_tokens, min_tokens, tuple(stop))
    return Request(uuid.uuid4().hex, tuple(prompt), sampling, stopping, **fields)


async def answer(client, asked):
    return await assemble(client.submit(asked))


async def ticket_for(prefill, asked):
    response = await answer(prefill, replace(asked, phase="prefill"))
    assert response.ticket is not None, response
    return response.ticket


async def split_answer(prefill, decode, asked):
    """Do what Dynamo's frontend does with a split request."""
    response = await answer(prefill, replace(asked, phase="prefill"))
    if response.ticket is None:
        return response
    return await answer(decode, replace(asked, phase="decode", ticket=response.ticket))


def outcome(response):
    """What a client sees of a response, less its logprobs, which rounding may move."""
    assert response.failure is None, response.failure
    return [(choice.token_ids, choice.finish) for choice in response.choices]


def is_idle(client):
    load = client.load
    held = load.blocks.get("active", 0) + load.blocks.get("leased", 0)
    return held == 0 and not any(load.requests.values())


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


async def until_idle(*clients):
    await until(lambda: all(map(is_idle, clients)))


def watch_batches(client):
    """A list that every later output batch is added to."""
    batches = []
    client.add_listener(batches.append)
    return batches


def transfer_outcomes(batches):
    return [report.outcome for batch in batches for report in batch.transfers]
