"""Draws ways to run the same requests, whose answers exact numerics keep equal bit for bit."""

import asyncio
import random
from collections import Counter

from msgspec.structs import replace

from baton.contract import Sampling
from baton.engines.builtin.core import scheduler
from tests.support.engines import answer, request, running, split_answer
from tests.support.tiny_models import VOCAB_SIZE

BIAS = tuple((token, (token % 9 - 4) * 0.7) for token in range(3, 200, 2))
SETTINGS = [
    Sampling(temperature=0, logprobs=0),
    Sampling(temperature=0, logprobs=5),
    Sampling(temperature=0.8, top_p=0.9, top_k=50, min_p=0.01, logprobs=2),
    Sampling(n=3, logprobs=1),
    Sampling(
        temperature=0.7,
        top_p=0.8,
        repetition_penalty=1.2,
        frequency_penalty=0.4,
        logprobs=3,
        logit_bias=BIAS,
    ),
    Sampling(n=2, logprobs=1, logit_bias=BIAS),
]
ANSWER_TOKENS = 24


def draw_requests(seed, lengths=(1, 2, 31, 64, 130, 245, 300, 760), vocab_size=VOCAB_SIZE):
    """Prompts that share prefixes. Some answers cross the ends of attention's segments."""
    pick = random.Random(seed)
    stem = pick.choices(range(3, vocab_size), k=max(lengths))
    requests = []
    for index, length in enumerate(lengths):
        shared = pick.randrange(length)
        prompt = stem[:shared] + pick.choices(range(3, vocab_size), k=length - shared)
        sampling = replace(SETTINGS[(seed + index) % len(SETTINGS)], seed=index)
        requests.append(request(prompt, ANSWER_TOKENS, sampling))
    return requests


def repeating(requests):
    """The same requests with only three tokens to choose from, so that drafts are often right."""
    few = {"allowed_token_ids": (5, 6, 7)}
    return [replace(each, sampling=replace(each.sampling, **few)) for each in requests]


def draw_limits(seed, requests):
    """An engine's options, with a pool that holds little more than the longest request."""
    pick = random.Random(seed)
    block_size = [32, 24, 128, 8, 16][seed % 5]
    longest = max(len(each.prompt) for each in requests) + 3 * (ANSWER_TOKENS + block_size)
    return {
        "block_size": block_size,
        "num_blocks": longest // block_size + 1,
        "max_num_tokens": pick.choice([17, 40, 100, 300]),
        "max_batch_size": pick.choice([4, 8, 16]),
        "overlap": pick.random() < 0.5,
        "cuda_graphs": seed % 2 == 0,
    }


def bits(response):
    assert response.failure is None, response.failure
    return [(choice.token_ids, choice.logprobs) for choice in response.choices]


async def alone(kit, requests):
    """Each in one chunk, with no other request, no cache and no drafts."""
    spec = kit.spec(prefix_caching=False, max_num_tokens=1024, speculative_tokens=0)
    async with running(spec) as engine:
        return [bits(await answer(engine, each)) for each in requests]


async def together(engine, requests, seed):
    order = random.Random(seed).sample(range(len(requests)), len(requests))
    answers = await asyncio.gather(*(answer(engine, requests[index]) for index in order))
    return [bits(answers[order.index(index)]) for index in range(len(requests))]


async def crowded(kit, requests, seed):
    """The answers from a cold cache and from a warm one, under drawn limits."""
    async with running(kit.spec(**draw_limits(seed, requests))) as engine:
        return [await together(engine, requests, seed + turn) for turn in range(2)]


async def preempted(kit, requests):
    """The answers to twins that outgrow the pool, and the number of preemptions."""
    requests = [each for each in requests if len(each.prompt) <= 32]
    twins = [replace(each, request_id=f"twin-{each.request_id}") for each in requests]
    async with running(kit.spec(block_size=4, num_blocks=30)) as engine:
        answers = await together(engine, requests + twins, 0)
        return answers[: len(requests)], engine.load.totals["preemptions"]


async def through_the_host_cache(kit, requests, seed):
    """The answers once other prompts have taken the whole pool, and the blocks that were loaded."""
    limits = draw_limits(seed, requests)
    async with running(kit.spec(**limits, host_cache_gb=0.05)) as engine:
        for each in (*requests, *(replace(each, cache_salt="other") for each in requests[-2:])):
            await answer(engine, each)
        return await together(engine, requests, seed), engine.load.host_copies["loaded"]


async def split(kit, requests):
    async with (
        running(kit.spec("prefill", max_num_tokens=100)) as prefill,
        running(kit.spec("decode")) as decode,
    ):
        answers = await asyncio.gather(*(split_answer(prefill, decode, each) for each in requests))
        assert decode.load.prompt_tokens["computed"] == 0
        return [bits(each) for each in answers]


async def migrated(kit, requests, answers, cut=9):
    """What is left of each single answer, and what another engine makes of its first tokens."""
    expected, resumed = [], []
    for asked, choices in zip(requests, answers, strict=True):
        if asked.sampling.n == 1:
            ((token_ids, logprobs),) = choices
            expected.append([(token_ids[cut:], logprobs[cut:])])
            prompt = asked.prompt + tuple(token_ids[:cut])
            resumed.append(request(prompt, ANSWER_TOKENS - cut, asked.sampling, resumed_tokens=cut))
    async with running(kit.spec()) as engine:
        return expected, await together(engine, resumed, 0)


def count_drafts(monkeypatch):
    """How many the engines of this process accept and reject from now on."""
    counts, count_accepted = Counter(), scheduler.count_accepted

    def counting(draft_ids, sampled):
        accepted = count_accepted(draft_ids, sampled)
        counts.update(accepted=accepted, rejected=len(draft_ids) - accepted)
        return accepted

    monkeypatch.setattr(scheduler, "count_accepted", counting)
    return counts


async def assert_same_bits_in_every_way(kit, requests, seeds):
    expected = await alone(kit, requests)
    for seed in seeds:
        assert await crowded(kit, requests, seed) == [expected, expected]
    answers, preemptions = await preempted(kit, requests)
    assert preemptions > 0 and answers == expected[: len(answers)]
    answers, num_loaded = await through_the_host_cache(kit, requests, seeds[0])
    assert num_loaded > 0 and answers == expected
    assert await split(kit, requests) == expected
    rest, resumed = await migrated(kit, requests, expected)
    assert resumed == rest
