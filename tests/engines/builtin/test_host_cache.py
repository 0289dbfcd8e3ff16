"""What the host cache keeps, and its memory. test_simulation.py covers its safety."""

import threading

import pytest
import torch
from msgspec.structs import replace

from baton.contract import BlocksRemoved, ClearCache, End, Request, StartError, Stopping, Tokens
from baton.engines.builtin.core import BlockCopy
from baton.engines.builtin.executor import host_memory
from tests.support.engines import BuiltinKit, answer, request, running, split_answer, until_idle
from tests.support.paged import random_prompts
from tests.support.simulation import Node, World, expected_tokens
from tests.support.tiny_models import VOCAB_SIZE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Worker(Node):
    """Its blocks hold 4 tokens."""

    def __init__(self, num_blocks, num_host_blocks):
        super().__init__(World(0), "only", num_blocks, 8, 64, False, None, num_host_blocks)

    def send(self, seed, num_blocks, max_tokens=1, **fields):
        (prompt,) = random_prompts([4 * num_blocks + 1], 12, seed)
        asked = Request(str(seed), tuple(prompt), stopping=Stopping(max_tokens), **fields)
        self.engine.send(asked)
        return asked

    def settle(self, copies=True):
        while self.engine.iterate() or (copies and self.copier.copies):
            for copy in list(self.copier.copies) if copies else ():
                self.copier.advance(copy)

    def ask(self, seed, num_blocks, copies=True, **fields):
        """How many of its blocks were cached."""
        self.batches.clear()
        asked = self.send(seed, num_blocks, **fields)
        self.settle(copies)
        (frame,) = self.frames(Tokens)
        assert list(frame.token_ids) == expected_tokens(asked, 0)
        return frame.cached_tokens // 4

    def frames(self, kind):
        return [each for batch in self.batches for each in batch.frames if isinstance(each, kind)]

    def num_removed(self):
        events = (event for batch in self.batches for event in batch.kv_events)
        return sum(len(e.block_hashes) for e in events if isinstance(e, BlocksRemoved))


def test_an_evicted_prefix_stays_announced_and_comes_back_for_its_own_salt():
    worker = Worker(10, 40)
    assert [worker.ask(1, 8), worker.ask(2, 9), worker.num_removed()] == [0, 0, 0]
    assert [worker.ask(1, 8, cache_salt="other"), worker.ask(1, 8)] == [0, 8]
    assert worker.host.copied == {"stored": 25, "loaded": 8}
    assert worker.batches[-1].load.prompt_tokens["cached"] == 32


def test_a_tier_smaller_than_the_pool_still_adds_to_it():
    hits = []
    for num_host_blocks in (0, 32):
        worker = Worker(64, num_host_blocks)
        hits.append([sum(worker.ask(seed, 4) for seed in range(19)) for _ in range(3)])
    assert hits == [[0, 0, 0], [0, 76, 76]]


def test_blocks_are_saved_even_if_the_next_request_takes_them_at_once():
    worker = Worker(12, 40)
    worker.send(1, 8, max_tokens=6)
    worker.send(2, 11)
    worker.settle()
    assert worker.ask(1, 8) == 8


def test_a_store_holds_up_nothing_and_keeps_the_blocks_that_were_not_reused():
    worker = Worker(10, 40)
    worker.ask(1, 8, copies=False)
    worker.ask(2, 4, copies=False)
    worker.settle()
    worker.ask(3, 9)
    assert worker.ask(1, 8) == 5


def test_a_load_holds_up_only_its_own_request():
    worker = Worker(16, 80)
    worker.ask(1, 8)
    worker.ask(2, 15)
    worker.batches.clear()
    worker.send(1, 8)
    worker.send(3, 2, max_tokens=5)
    worker.settle(copies=False)
    assert [end.request_id for end in worker.frames(End)] == ["3"]
    assert worker.batches[-1].load.requests["transferring"] == 1


@pytest.mark.parametrize("copies", [True, False], ids=["stored", "being stored"])
def test_clearing_empties_both_tiers(copies):
    worker = Worker(10, 40)
    worker.ask(1, 4)
    worker.ask(1, 8, copies)
    worker.engine.send(ClearCache())
    worker.settle()
    assert worker.num_removed() == 8 and worker.host.counts() == {"free": 40, "cached": 0}
    assert worker.ask(1, 8) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_memory_gives_back_the_bits_and_a_small_copy_passes_a_large_one(monkeypatch, dtype):
    monkeypatch.setitem(host_memory._SLICE_BYTES, "loaded", 3 * 64)
    bits = torch.randint(256, (40, 64), dtype=torch.uint8, device=DEVICE)
    pool, ended, events = bits.clone().view(dtype), [], [threading.Event() for _ in range(3)]
    if pool.is_cuda:
        torch.cuda.synchronize()
    memory = host_memory.HostMemory(pool, 20, ended.append)
    try:
        sources, slots = [3, 4, 5, 9, 1, 2, 12, 13, 14, 15], [0, 1, 2, 3, 7, 8, 9, 11, 12, 19]
        memory.start(BlockCopy("stored", sources, slots), events[0].set)
        assert events[0].wait(10)
        memory.start(BlockCopy("loaded", [], []), events[1].wait)  # until both copies are queued
        large = BlockCopy("loaded", list(range(20, 30)), slots)
        memory.start(large, lambda: (ended.append("large"), events[2].set()))
        memory.start(BlockCopy("loaded", [39], [7]), lambda: ended.append("small"))
        assert list(memory.thread_progress()) == ["host cache, loaded"]
        events[1].set()
        assert events[2].wait(10) and ended == ["small", "large"]
    finally:
        memory.close()
    bits[20:30], bits[39] = bits[sources], bits[1]
    assert torch.equal(pool.view(torch.uint8), bits)


async def test_both_roles_load_their_own_and_decode_pulls_only_the_rest(tiny_model):
    kit = BuiltinKit(tiny_model, block_size=16, num_blocks=20, host_cache_gb=0.01)
    first, other, more = random_prompts([160, 300, 40], VOCAB_SIZE)
    async with running(kit.spec("prefill")) as prefill, running(kit.spec("decode")) as decode:
        for prompt in (first, other):
            await split_answer(prefill, decode, request(prompt, 4))
        asked = request(first + more, 8)
        response = await split_answer(prefill, decode, asked)
        await until_idle(prefill, decode)
        assert prefill.load.prompt_tokens == {"computed": 500, "cached": 160, "transferred": 0}
        assert decode.load.prompt_tokens == {"computed": 0, "cached": 160, "transferred": 500}
        assert min(each.load.host_copies["loaded"] for each in (prefill, decode)) >= 9
        assert response.choices == (await answer(decode, replace(asked, cache_salt="x"))).choices
        layout = decode.info.layout
        block_bytes = 16 * layout.layers * layout.kv_heads * layout.head_dim * 2 * 4
        assert sum(decode.load.host_blocks.values()) == int(0.01 * 2**30) // block_bytes


@pytest.mark.parametrize(
    ("size", "words"), [(900_000, "GiB of memory available"), (1e-9, "one block")]
)
async def test_a_size_that_cannot_be_is_refused_at_the_start(tiny_model, size, words):
    with pytest.raises(StartError, match=f"--host-cache-gb is .*{words}"):
        async with running(BuiltinKit(tiny_model).spec(host_cache_gb=size)):
            pass
