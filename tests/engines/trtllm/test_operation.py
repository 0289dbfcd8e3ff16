"""Clearing the cache, and telling an engine that hangs."""

import asyncio
from unittest.mock import Mock

from baton.contract import BlocksRemoved, BlocksStored


def hashes(adapter, kind):
    return [h for event in adapter.events if isinstance(event, kind) for h in event.block_hashes]


async def test_a_release_without_a_reset_refuses_to_clear(start):
    adapter = await start()
    assert "restart the worker" in (await adapter.client.clear_cache()).refusal


async def test_a_reset_withdraws_every_published_block_but_waits_for_no_request(start):
    adapter = await start()
    adapter.client._engine._llm.reset_prefix_cache = adapter.fake.pools[0]._reusable.clear
    await adapter.answer(range(10, 110))
    await adapter.until(lambda: len(hashes(adapter, BlocksStored)) == 3)
    assert (await adapter.client.clear_cache()).evicted_blocks == 3
    assert hashes(adapter, BlocksRemoved) == hashes(adapter, BlocksStored)[::-1]
    assert (await adapter.answer(range(10, 110))).cached_tokens == 0

    stream = adapter.submit(stopping={"max_tokens": 2000})
    assert "no request is open" in (await adapter.client.clear_cache()).refusal
    stream.abort()


async def test_a_reset_that_fails_in_any_way_is_a_refusal(start):
    adapter = await start()
    adapter.client._engine._llm.reset_prefix_cache = Mock(side_effect=Exception("RPC timed out"))
    assert "RPC timed out" in (await adapter.client.clear_cache()).refusal
    assert len(await adapter.tokens()) == 12


async def test_progress_moves_with_the_engine_and_stands_still_with_it(start):
    async def two_heartbeats():
        seen = []
        for _ in range(3):  # the first may be from before
            before = client.heartbeats
            while client.heartbeats == before:
                await asyncio.sleep(0.01)
            seen.append(client.progress)
        return seen[1:]

    adapter = await start()
    client, iterate = adapter.client, adapter.fake._iterate
    adapter.fake._iterate = lambda: None
    adapter.submit(stopping={"max_tokens": 2000})
    first, second = await asyncio.wait_for(two_heartbeats(), 10)
    assert first == second is not None
    adapter.fake._iterate = iterate
    await adapter.until(lambda: client.progress != second)
