"""Embeddings from an encoder to prefill, and KV cache on to decode, over real NIXL."""

import asyncio

import pytest
from msgspec.structs import replace

from baton.contract import Sampling, assemble, ticket_from_text, ticket_to_text
from baton.engines.builtin.vision import embedding_transfer
from tests.support.engines import (
    answer,
    outcome,
    running,
    split_answer,
    ticket_for,
    transfer_outcomes,
    until,
    until_idle,
    watch_batches,
)
from tests.support.tiny_vision import UNTILED, picture, reference_answer

pytestmark = pytest.mark.slow

TEXT, FILES = "Compare <image> with <image>.", [picture(1), picture(2, (30, 70))]
NO_IMAGES = {"encoded": 0, "cached": 0, "transferred": 0}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that the tiny model's embeddings take several, the last in part."""
    monkeypatch.setattr(embedding_transfer, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(embedding_transfer, "POOL_BYTES", 64_000)


@pytest.fixture
def expected(kit):
    return [(reference_answer(kit.folder, TEXT, FILES, 8)[1], "length")]


@pytest.fixture
async def encoder(kit):
    async with running(kit.spec("encode")) as client:
        yield client


@pytest.fixture
async def prefill(kit):
    async with running(kit.spec("prefill")) as client:
        yield client


@pytest.fixture
async def decode(kit):
    async with running(kit.spec("decode")) as client:
        yield client


async def encoded(encoder, asked):
    response = await answer(encoder, replace(asked, phase="encode"))
    assert (response.reason, response.choices) == ("stop", ())
    return replace(asked, image_ticket=ticket_from_text(ticket_to_text(response.ticket)))


async def until_released(encoder):
    await until(lambda: encoder.load.image_leases == 0)
    assert encoder.load.totals["expired_leases"] == 0


async def test_each_image_is_encoded_once_and_crosses_once(kit, encoder, prefill, decode, expected):
    length, _ = reference_answer(kit.folder, TEXT, FILES, 1)
    for _ in range(2):
        asked = await encoded(encoder, kit.request(TEXT, FILES))
        assert encoder.load.image_leases == 2
        response = await split_answer(prefill, decode, asked)
        assert outcome(response) == expected
        assert len(asked.prompt) + response.added_tokens == length
        await until_released(encoder)
    await until_idle(encoder, prefill, decode)
    assert encoder.load.images == {"encoded": 2, "cached": 2, "transferred": 0}
    assert prefill.load.images == {"encoded": 0, "cached": 2, "transferred": 2}
    assert decode.load.images == NO_IMAGES and decode.load.prompt_tokens["computed"] == 0


async def test_an_encoder_has_no_language_model(kit, encoder):
    assert encoder.info.num_blocks is None and encoder.load.blocks == {}
    assert set(encoder.info.role_refusals) == {"aggregated", "prefill", "decode"}
    assert "no language model" in (await answer(encoder, kit.request("Hi"))).failure.message
    probe = await answer(encoder, kit.request("Hi", phase="encode", probe=True))
    assert (probe.reason, probe.ticket) == ("stop", None)
    many = kit.request("", [FILES[0]] * 30, phase="encode")
    assert "the context holds 2048" in (await answer(encoder, many)).failure.message


async def test_unused_embeddings_are_released(kit, encoder, prefill):
    encoder.release((await encoded(encoder, kit.request(TEXT, FILES))).image_ticket)
    await until_released(encoder)
    for asked in (kit.request("No placeholder", FILES), kit.request(TEXT, FILES, 0)):
        assert (await answer(prefill, await encoded(encoder, asked))).reason == "error"
        await until_released(encoder)
    for engine, asked in [
        (encoder, kit.request(TEXT, FILES, phase="encode")),
        (prefill, await encoded(encoder, kit.request(TEXT, FILES, 500))),
    ]:
        stream = engine.submit(asked)
        stream.abort()
        assert (await assemble(stream)).reason == "cancelled"
    await until_released(encoder)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("expired", "its lease had ended"),
        ("mismatched", "--mm-processor-kwargs"),
        ("full", "no room for a lease"),
        ("gone", "the encode worker"),
    ],
)
async def test_a_failed_pull_falls_back_to_the_tower(kit, expected, caplog, fault, cause):
    options = {"expired": {"lease_seconds": 0.05}, "mismatched": {"mm_processor_kwargs": UNTILED}}
    timeout = 0.5 if fault == "gone" else 10  # a busy host must not turn one cause into another
    async with running(kit.spec(transfer_timeout_seconds=timeout)) as engine:
        async with running(kit.spec("encode", **options.get(fault, {}))) as encoder:
            asked = await encoded(encoder, kit.request(TEXT, FILES))
            if fault == "expired":
                await until(lambda: encoder.load.totals["expired_leases"] == 2)
            elif fault == "full":
                asked = await encoded(encoder, kit.request(TEXT, FILES))
            elif fault == "gone":
                await encoder.close()
            assert outcome(await answer(engine, asked)) == expected
        assert engine.load.images == NO_IMAGES | {"encoded": 2}
        assert engine.load.totals["image_fallbacks"] == 2
    warnings = [each for each in caplog.messages if each.startswith("Encoding an image here")]
    assert warnings and len(set(warnings)) == len(warnings) and cause in warnings[0]


async def test_decode_encodes_when_its_pull_fails(kit, prefill, decode):
    sampling = Sampling(seed=5, n=3)
    whole = outcome(await answer(prefill, kit.request(TEXT, FILES, 8, sampling)))
    asked, batches = kit.request(TEXT, FILES, 8, sampling), watch_batches(decode)
    ticket = await ticket_for(prefill, asked)
    prefill.release(ticket)
    await until_idle(prefill)
    assert outcome(await answer(decode, replace(asked, phase="decode", ticket=ticket))) == whole
    assert transfer_outcomes(batches) == ["recomputed"] and decode.load.images["encoded"] == 2


async def test_decode_encodes_what_a_preemption_has_lost(kit, prefill):
    cases = [("<image>", [picture(seed)], 60) for seed in range(3)]
    async with running(kit.spec("decode", num_blocks=30, prefix_caching=False)) as decode:
        splits = (split_answer(prefill, decode, kit.request(*case)) for case in cases)
        actual = [outcome(each)[0][0] for each in await asyncio.gather(*splits)]
        await until_idle(prefill, decode)
        assert decode.load.totals["preemptions"] > 0 and decode.load.images["encoded"] > 0
    assert actual == [reference_answer(kit.folder, *case)[1] for case in cases]


async def test_a_ticket_for_other_images_is_not_used(kit, prefill, decode, expected):
    ticket = await ticket_for(prefill, kit.request(TEXT, FILES[::-1]))
    asked = kit.request(TEXT, FILES, phase="decode", ticket=ticket)
    assert outcome(await answer(decode, asked)) == expected
    await until_idle(prefill, decode)
    assert decode.load.prompt_tokens["transferred"] == 0


async def test_decode_refuses_an_answer_that_the_images_leave_no_room_for(kit, prefill, decode):
    response = await split_answer(prefill, decode, kit.request(TEXT, FILES, 2000))
    assert response.choices == () and "the images add at least" in response.failure.message
    await until_idle(prefill, decode)
