"""Images on the multimodal input path, and through the encoder."""

import json
from pathlib import Path

import pytest

from baton.contract import InProcessClient, StartError, assemble
from baton.engines.trtllm import image_inputs
from tests.support.tiny_models import TINY_SHAPE
from tests.support.tiny_vision import IMAGE_TOKEN_ID, contract_images, picture, save_processor
from tests.support.trtllm import CURRENT, LEGACY, worker_spec

PROMPT = (*range(40, 80), IMAGE_TOKEN_ID, *range(40, 80))
RED, BLUE = (contract_images([picture(seed)]) for seed in (1, 2))
ROWS = 8  # of the fake's processor, for pictures of this width
MULTIMODAL = "--modality=multimodal"
UNTILED = '--mm-processor-kwargs={"do_image_splitting": false}'


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """The fake needs no weights."""
    folder = tmp_path_factory.mktemp("vision")
    language = TINY_SHAPE | {"vocab_size": IMAGE_TOKEN_ID + 8}
    config = {"text_config": language, "vision_config": {}, "image_token_id": IMAGE_TOKEN_ID}
    (folder / "config.json").write_text(json.dumps(config))
    save_processor(folder)
    return str(folder)


async def ask(adapter, images=RED, prompt=PROMPT, options=None, **fields):
    return await adapter.answer(prompt, request={"images": images, **fields}, **options or {})


async def split(prefill, decode, images=RED, options=None, **fields):
    ticket = (await ask(prefill, images, options=options, phase="prefill", **fields)).ticket
    return await ask(decode, images, options=options, phase="decode", ticket=ticket, **fields)


async def encode(encoder, images=RED, prompt=PROMPT):
    return (await ask(encoder, images, prompt, phase="encode")).ticket


def allocated(encoder):
    return list(Path(encoder.client._engine._llm._memory.name).iterdir())


async def test_images_and_options_reach_the_processor(start):
    tiled, untiled = (
        await start("aggregated", MULTIMODAL),
        await start("aggregated", MULTIMODAL, UNTILED),
    )
    red, blue, again = [await ask(tiled, each) for each in (RED, BLUE, RED)]
    assert red.choices == again.choices != blue.choices
    assert [each.cached_tokens for each in (red, blue, again)] == [0, 0, 64]
    assert (red.added_tokens, (await ask(untiled)).added_tokens) == (ROWS - 1, 3)
    assert tiled.client.load.images == {"encoded": 3, "transferred": 0}
    assert sum(tiled.client.load.prompt_tokens.values()) == 3 * (len(PROMPT) + ROWS - 1)
    text = tuple(range(100, 140))
    await tiled.tokens(text)
    await tiled.until(lambda: tiled.events)
    assert [event.token_ids for event in tiled.events] == [text[:32]]


@pytest.mark.parametrize("release", [CURRENT])
async def test_an_images_digest_in_an_event_is_not_published(start, caplog):
    adapter = await start(
        "aggregated", MULTIMODAL, kv_cache_config={"use_kv_cache_manager_v2": True}
    )
    assert (await ask(adapter)).failure is None
    await adapter.tokens(range(100, 140))
    await adapter.until(lambda: adapter.events)
    assert [event.token_ids for event in adapter.events] == [tuple(range(100, 132))]
    assert caplog.messages == []


async def test_bad_requests_are_refused(start):
    adapter = await start("aggregated", MULTIMODAL, "--max-seq-len=96")
    for images, prompt, words in [
        (RED, PROMPT, "the images add at least 7 tokens"),
        (RED + BLUE, PROMPT, "the images cannot be used"),
        (contract_images([b"text"]), PROMPT, "not a PNG"),
    ]:
        failure = (await ask(adapter, images, prompt)).failure
        assert failure.kind == "invalid_request" and words in failure.message


async def test_a_text_model_does_not_start_as_multimodal(release, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_SHAPE))
    save_processor(tmp_path)
    with pytest.raises(StartError, match="takes no images"):
        await InProcessClient.start(worker_spec(release, tmp_path, "aggregated", MULTIMODAL))


async def test_three_workers_answer_as_one(start):
    encoder = await start("encode")
    prefill, decode = await start("prefill", MULTIMODAL), await start("decode", MULTIMODAL)
    response = await split(prefill, decode, image_ticket=await encode(encoder))
    assert decode.outcomes == ["ok"] and allocated(encoder) == []
    counts = [each.client.load.images for each in (encoder, prefill, decode)]
    assert [(each["encoded"], each.get("transferred", 0)) for each in counts] == [
        (1, 0),
        (0, 1),
        (0, 0),
    ]
    whole = await ask(decode)
    assert (response.choices, response.added_tokens) == (whole.choices, ROWS - 1)
    await prefill.until_idle()


async def test_decode_encodes_after_a_failed_transfer_and_for_another_image(start):
    flags = MULTIMODAL, "--kv-transfer-timeout-seconds=0.1"
    prefill, decode = await start("prefill", *flags), await start("decode", *flags)
    options = {"allowed_token_ids": tuple(range(40, 80))}  # which come back from text unchanged
    whole = await ask(prefill, options=options)
    other = (await ask(prefill, BLUE, phase="prefill")).ticket
    mistaken = await ask(decode, options=options, phase="decode", ticket=other)
    await decode.until_idle()
    decode.fake.transfers_paused = True
    assert whole.choices == mistaken.choices == (await split(prefill, decode, RED, options)).choices
    assert decode.outcomes == ["recomputed"] * 2


async def test_embeddings_that_cannot_be_used_are_freed_and_replaced(start, release, monkeypatch):
    encoder, adapter = await start("encode"), await start("aggregated", MULTIMODAL)
    whole = await ask(adapter)
    assert (await ask(adapter, image_ticket=await encode(encoder, BLUE))).choices == whole.choices
    await adapter.until(lambda: not allocated(encoder))

    lost = await encode(encoder)
    encoder.client.release(lost)
    await adapter.until(lambda: not allocated(encoder))
    assert (await ask(adapter, image_ticket=lost)).choices == whole.choices

    two = RED + BLUE, (IMAGE_TOKEN_ID, *PROMPT)  # the older release takes only one handle
    pair = await ask(adapter, *two, image_ticket=await encode(encoder, *two))
    assert pair.choices == (await ask(adapter, *two)).choices
    await adapter.until(lambda: not allocated(encoder))

    distant = await encode(encoder)
    monkeypatch.setattr(image_inputs, "_host", lambda: "another")
    assert (await ask(adapter, image_ticket=distant)).choices == whole.choices
    assert adapter.client.load.totals["image_fallbacks"] == 3 + 2 * (release == LEGACY)


async def test_an_aborted_request_frees_its_embeddings(start):
    encoder, adapter = await start("encode"), await start("aggregated", MULTIMODAL)
    stream = adapter.submit(PROMPT, request={"images": RED, "image_ticket": await encode(encoder)})
    stream.abort()
    assert (await assemble(stream)).reason == "cancelled"
    await adapter.until(lambda: not allocated(encoder))
