"""Images on a GPU, against the CPU path, which other tests compare with `transformers`."""

import asyncio

import pytest
from msgspec.structs import replace

from baton.contract import ChildProcessClient
from tests.gpu.test_engine import outcomes, synchronizing_is_an_error
from tests.support.engines import answer, outcome, running, split_answer, until, until_idle
from tests.support.tiny_vision import VisionKit, picture, save_tiny_vision_model

CASES = [
    ("Look at <image> and tell.", [picture(1)]),
    ("Look at <image> and tell.", [picture(2)]),
    ("<image>, <image>", [picture(3, (90, 20)), picture(1)]),
    ("Only text.", []),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("vision"))


def on_the_gpu(model, **options):
    return VisionKit(model, device="cuda", block_size=32, max_batch_size=4, **options)


@pytest.fixture(scope="module")
def expected(model):
    async def compute():
        kit = VisionKit(model)
        async with running(kit.spec(handoff=False)) as engine:
            return await answers(kit, lambda asked: answer(engine, asked))

    return asyncio.run(compute())


def answers(kit, answer_one):
    return outcomes(answer_one, [kit.request(*case, 60) for case in CASES])


def test_steps_with_embeddings_do_not_synchronize(model, expected):
    async def check():
        # Beside running streams a prompt gets chunks of one token, which no graph may replay.
        kit = on_the_gpu(model, max_num_tokens=4, num_blocks=10, prefix_caching=False)
        async with running(kit.spec(handoff=False)) as engine:
            assert await answers(kit, lambda asked: answer(engine, asked)) == expected
            with synchronizing_is_an_error():  # the tower does, but now the images are cached
                assert await answers(kit, lambda asked: answer(engine, asked)) == expected
            assert engine.load.images["encoded"] == 3
            await until_idle(engine)

    asyncio.run(check())


def test_encode_prefill_and_decode_in_three_processes(model, expected):
    async def check():
        kit = on_the_gpu(model)
        roles = ("encode", "prefill", "decode")
        clients = await asyncio.gather(*(ChildProcessClient.start(kit.spec(r)) for r in roles))
        encoder, prefill, decode = clients

        async def answer_one(asked):
            ticket = (await answer(encoder, replace(asked, phase="encode"))).ticket
            return await split_answer(prefill, decode, replace(asked, image_ticket=ticket))

        try:
            assert await answers(kit, answer_one) == expected
            await until(lambda: encoder.load.image_leases == 0)
            assert prefill.load.images["transferred"] >= 3 and prefill.load.images["encoded"] == 0
            assert decode.load.prompt_tokens["computed"] == decode.load.images["encoded"] == 0
            # As after a change of role: the other way round, and from an engine to itself.
            for pair in ((decode, prefill), (prefill, prefill)):
                await prefill.clear_cache()
                response = await split_answer(*pair, kit.request(*CASES[0], 60))
                assert outcome(response) == expected[0]
            await until_idle(*clients)
        finally:
            await asyncio.gather(*(each.close() for each in clients))

    asyncio.run(check())


def test_bfloat16_serves_images(model):
    async def check():
        kit = on_the_gpu(model, dtype="bfloat16")
        async with running(kit.spec(handoff=False)) as engine:
            first, second, *_ = await answers(kit, lambda asked: answer(engine, asked))
            assert first != second

    asyncio.run(check())
