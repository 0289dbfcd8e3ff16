"""The same tokens and logprobs however a request is run, on the CPU."""

import asyncio

import pytest

from baton.engines.builtin.models import loader
from tests.support import exactness, reference_backend
from tests.support.engines import BuiltinKit

REQUESTS = exactness.draw_requests(0, lengths=(1, 2, 31, 40, 64, 130, 245))
DTYPES = [
    "bfloat16",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("float32", "float16")),
]


@pytest.fixture(scope="module", params=DTYPES)
def kit(request, tiny_model):
    return BuiltinKit(tiny_model, dtype=request.param, max_batch_size=16, max_num_tokens=512)


@pytest.fixture(scope="module")
def expected(kit):
    return asyncio.run(exactness.alone(kit, REQUESTS))


@pytest.mark.parametrize("seed", range(3))
async def test_in_any_batch_chunks_and_blocks_with_a_cold_cache_or_a_warm(kit, expected, seed):
    assert await exactness.crowded(kit, REQUESTS, seed) == [expected, expected]


async def test_after_a_preemption(kit, expected):
    answers, preemptions = await exactness.preempted(kit, REQUESTS)
    assert preemptions > 0 and answers == expected[: len(answers)]


@pytest.mark.parametrize("seed", [1, 3])
async def test_after_a_round_trip_through_the_host_cache(kit, expected, seed):
    answers, num_loaded = await exactness.through_the_host_cache(kit, REQUESTS, seed)
    assert num_loaded > 0 and answers == expected


async def test_when_split(kit, expected):
    assert await exactness.split(kit, REQUESTS) == expected


async def test_after_a_migration(kit, expected):
    rest, resumed = await exactness.migrated(kit, REQUESTS, expected)
    assert resumed == rest


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
        pytest.param({"dtype": "float32"}, marks=pytest.mark.slow),
    ],
    ids=["fp8", "float32"],
)
async def test_with_speculation(tiny_model, monkeypatch, options):
    drafts = exactness.count_drafts(monkeypatch)
    kit = BuiltinKit(tiny_model, max_batch_size=16, speculative_tokens=4, **options)
    await exactness.assert_same_bits_in_every_way(kit, exactness.repeating(REQUESTS), range(3))
    assert min(drafts["accepted"], drafts["rejected"]) > 50


@pytest.mark.slow
async def test_each_check_fails_where_the_order_of_addition_is_free(tiny_model, monkeypatch):
    monkeypatch.setattr(loader, "backend_for", lambda device, exact: reference_backend)
    kit = BuiltinKit(tiny_model, max_batch_size=16, max_num_tokens=512)
    expected = await exactness.alone(kit, REQUESTS)
    assert expected not in await exactness.crowded(kit, REQUESTS, 0)
    answers, _ = await exactness.preempted(kit, REQUESTS)
    assert answers != expected[: len(answers)]
    assert await exactness.split(kit, REQUESTS) != expected
    rest, resumed = await exactness.migrated(kit, REQUESTS, expected)
    assert resumed != rest
