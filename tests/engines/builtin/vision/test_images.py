"""One engine that encodes by itself, against `transformers`."""

import asyncio
import re
import threading

import pytest
import torch
from msgspec.structs import replace

from baton.contract import BlocksStored, EncodedImage, InProcessClient, Sampling, StartError
from baton.contract.limits import MAX_IMAGE_BYTES
from baton.engines.builtin.vision.cache import Embedding, EmbeddingCache
from baton.engines.builtin.vision.tower import Tower
from tests.support.engines import answer, outcome, running, until, until_idle, watch_batches
from tests.support.tiny_vision import (
    IMAGE_TOKEN_ID,
    UNTILED,
    picture,
    reference_answer,
)

RED, BLUE, WIDE = picture(1), picture(2), picture(3, (90, 20))
ABOUT = "Sixteen bytes go <image> before it, and more after."
CASES = [
    (ABOUT, [RED]),
    (ABOUT, [BLUE]),
    ("<image><image>Twice: <image>", [WIDE, RED, WIDE]),
    ("Only text.", []),
]


def seen(asked, response):
    """The prompt's length in the usage, and the answer."""
    return len(asked.prompt) + response.added_tokens, outcome(response)[0][0]


@pytest.mark.parametrize(
    ("options", "overlap"), [({}, True), (UNTILED, False)], ids=["tiled", "untiled"]
)
@pytest.mark.slow
async def test_answers_equal_transformers_through_chunks_and_preemption(kit, options, overlap):
    expected = [reference_answer(kit.folder, *case, 40, **options) for case in CASES]
    assert expected[0][1] != expected[1][1]
    blocks = (max(length for length, _ in expected) + 40) // 8 + 1
    limits = {"max_num_tokens": 13, "num_blocks": blocks, "overlap": overlap}
    async with running(kit.spec(mm_processor_kwargs=options, **limits)) as engine:
        asked = [kit.request(*case, 40) for case in CASES * 2]
        # A slow tower can space the first round out. The second finds every image cached.
        for _ in range(2):
            responses = await asyncio.gather(*(answer(engine, each) for each in asked))
            await until_idle(engine)
            assert list(map(seen, asked, responses)) == expected * 2
        assert engine.load.totals["preemptions"] > 0
        assert engine.load.images == {"encoded": 3, "cached": 17, "transferred": 0}
        assert sum(engine.load.prompt_tokens.values()) == 4 * sum(each[0] for each in expected)


async def test_blocks_are_shared_by_content_and_the_router_hears_only_of_the_text_before(kit):
    async with running(kit.spec()) as engine:
        batches = watch_batches(engine)
        asked = [kit.request(ABOUT, [each]) for each in (RED, BLUE, RED)]
        responses = [await answer(engine, each) for each in asked]
        length = len(asked[0].prompt) + responses[0].added_tokens
        assert [each.cached_tokens for each in responses] == [0, 16, (length - 1) // 8 * 8]
        await engine.clear_cache()
        stored, removed = (event for batch in batches for event in batch.kv_events)
        assert isinstance(stored, BlocksStored) and stored.token_ids == asked[0].prompt[:16]
        assert sorted(removed.block_hashes) == sorted(stored.block_hashes)
        await answer(engine, asked[0])
        assert engine.load.images == {"encoded": 3, "cached": 1, "transferred": 0}


async def test_a_migrated_answer_goes_on_even_if_it_has_the_image_token(kit):
    sampling = Sampling(seed=3, presence_penalty=0.5, allowed_token_ids=(IMAGE_TOKEN_ID, 7, 8))
    async with running(kit.spec()) as engine:
        asked = kit.request(ABOUT, [RED], 24, sampling)
        ((whole, _),) = outcome(await answer(engine, asked))
        assert IMAGE_TOKEN_ID in whole[:12]
        await engine.clear_cache()
        moved = kit.request(ABOUT, [RED], 12, sampling, resumed_tokens=12)
        moved = replace(moved, prompt=asked.prompt + whole[:12])
        assert outcome(await answer(engine, moved)) == [(whole[12:], "length")]


async def test_bad_requests_are_refused_before_the_tower_runs(kit):
    async with running(kit.spec(max_seq_len=128)) as engine:
        for asked, words in [
            (kit.request("None", [RED]), "1 images, but its prompt has 0"),
            (kit.request("<image><image>", [RED]), "1 images, but its prompt has 2"),
            (kit.request("<image><image>", [RED, BLUE]), "the images add at least .* holds 128"),
            (kit.request("<image>", [RED], 100), "the answer needs 100"),
            (kit.request("<image><image>", [WIDE, RED[:70]]), "image 2 cannot be used: .*damaged"),
            (kit.request("<image>", [bytes(MAX_IMAGE_BYTES + 1)]), "bytes together"),
            (kit.request("<image>", [RED], phase="encode"), "has to be started as one"),
        ]:
            failure = (await answer(engine, asked)).failure
            assert failure.kind == "invalid_request" and re.search(words, failure.message), failure
        assert engine.load.images["encoded"] == 0
        unlimited = kit.request("<image>", [RED], None)
        length, tokens = seen(unlimited, await answer(engine, unlimited))
        assert length + len(tokens) == 128


async def test_without_its_tower_a_vision_model_serves_text(kit):
    async with running(kit.spec(multimodal=False)) as engine:
        asked = kit.request("Only text.")
        assert seen(asked, await answer(engine, asked)) == reference_answer(
            kit.folder, *CASES[3], 8
        )
        refused = await answer(engine, kit.request(ABOUT, [RED]))
        assert "serves text only" in refused.failure.message


async def test_what_cannot_work_stops_the_start(kit, tiny_model):
    for options, words in [
        ({"model": tiny_model}, "has no vision tower"),
        ({"mm_processor_kwargs": {"do_image_spliting": False}}, "no option 'do_image_spliting'"),
        ({"mm_processor_kwargs": {"size": "large"}}, "fails with --mm-processor-kwargs"),
        ({"mm_processor_kwargs": {"image_seq_len": 3}}, "80 embeddings, but .* room for 15"),
    ]:
        with pytest.raises(StartError, match=words):
            await InProcessClient.start(kit.spec(**options))


async def test_streams_and_signs_of_life_go_on_beside_a_slow_tower(kit, monkeypatch):
    tiles, embed = threading.Semaphore(0), Tower.embed
    calls = []

    def slowly(tower, pixels):
        calls.append(pixels)
        assert tiles.acquire(timeout=20)
        return embed(tower, pixels)

    monkeypatch.setattr(Tower, "embed", slowly)
    async with running(kit.spec()) as engine:
        stream = engine.submit(kit.request(ABOUT, [RED]))
        await until(lambda: len(calls) == 1)
        assert (await answer(engine, kit.request("Text"))).reason == "length"
        assert engine.load.requests == {"waiting": 1, "transferring": 0, "running": 0}
        await until(lambda: engine.progress == 2)  # the processor, and the first tile
        tiles.release()
        await until(lambda: engine.progress == 3)
        stream.abort()
        assert (await anext(stream)).reason == "cancelled"
        await until(lambda: engine.progress is None)
        tiles.release(5)
    assert len(calls) == 2


def test_the_cache_keeps_the_most_recently_used_that_fit():
    cache = EmbeddingCache(capacity_bytes=100)
    for key, size in [(b"a", 40), (b"b", 40), (b"huge", 101), (b"c", 40)]:
        cache.put(Embedding(EncodedImage(key, ()), torch.zeros(size, dtype=torch.uint8)))
        cache.get(b"a")
    assert [key for key in (b"a", b"b", b"huge", b"c") if cache.get(key)] == [b"a", b"c"]
