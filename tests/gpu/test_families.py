"""Every kind of model on a GPU, in CUDA graphs where it has them."""

import asyncio

import pytest

from baton.engines.builtin.models.registry import FAMILIES
from tests.support import exactness
from tests.support.engines import BuiltinKit, answer, outcome, request, running
from tests.support.tiny_families import FALLBACK, error_against_transformers, save_named_model

LIMITS = {"max_batch_size": 16, "max_num_tokens": 512}


@pytest.mark.parametrize("name", [*FAMILIES, *FALLBACK])
def test_logits_equal_those_of_transformers(tmp_path, name):
    assert error_against_transformers(save_named_model(tmp_path, name), device="cuda") < 2e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_native_familys_answers_keep_their_bits(tmp_path, name):
    async def check():
        folder = save_named_model(tmp_path, name)
        kit = BuiltinKit(folder, device="cuda", dtype="bfloat16", numerics="exact", **LIMITS)
        requests = exactness.draw_requests(0)
        expected = await exactness.alone(kit, requests)
        for seed in range(2):  # with graphs, and without
            assert await exactness.crowded(kit, requests, seed) == [expected, expected]
        assert await exactness.split(kit, requests) == expected

    asyncio.run(check())


@pytest.mark.parametrize("name", FALLBACK)
def test_a_model_of_transformers_answers_as_on_the_cpu(tmp_path, name):
    async def answers(device):
        async with running(BuiltinKit(folder, device=device, **LIMITS).spec()) as engine:
            asked = [request(range(3, 3 + length)) for length in (1, 40, 100)]
            return await asyncio.gather(*(answer(engine, each) for each in asked))

    folder = save_named_model(tmp_path, name)
    on_gpu, on_cpu = (list(map(outcome, asyncio.run(answers(each)))) for each in ("cuda", "cpu"))
    assert on_gpu == on_cpu
