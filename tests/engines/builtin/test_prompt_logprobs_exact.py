"""Scoring an answer gives exactly the logprobs with which it was generated."""

import asyncio

import pytest

from baton.engines.builtin.models import loader
from tests.support import exactness, reference_backend
from tests.support.engines import BuiltinKit
from tests.support.scoring import Answers

pytestmark = pytest.mark.slow

REQUESTS = exactness.draw_requests(0, lengths=(1, 2, 31, 130, 300))


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def answers(request, tiny_model):
    return asyncio.run(Answers.generate(BuiltinKit(tiny_model, dtype=request.param), REQUESTS))


@pytest.mark.parametrize("seed", range(2))
async def test_in_any_batch_and_chunks_with_a_cold_cache_or_a_warm_one(answers, seed):
    assert await answers.crowded(seed) == [answers.logprobs] * 2


async def test_when_split(answers):
    assert await answers.split() == answers.logprobs


async def test_after_a_migration(answers):
    assert await answers.migrated() == answers.logprobs


async def test_each_check_fails_where_the_order_of_addition_is_free(tiny_model, monkeypatch):
    monkeypatch.setattr(loader, "backend_for", lambda device, exact: reference_backend)
    answers = await Answers.generate(BuiltinKit(tiny_model), REQUESTS)
    assert answers.logprobs not in await answers.crowded(0)
    assert await answers.split() != answers.logprobs
    assert await answers.migrated() != answers.logprobs
