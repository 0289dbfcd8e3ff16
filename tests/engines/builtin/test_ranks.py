"""Engines of several ranks: their answers, their handoffs, and their ends."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest
import pytest_asyncio
from msgspec.structs import replace

from baton.contract import ChildProcessClient, Guide, Sampling, StartError
from tests.support.engines import (
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    ticket_for,
    transfer_outcomes,
    until,
    until_idle,
    watch_batches,
)
from tests.support.paged import random_prompts
from tests.support.ranks import WIDE_SHAPE, followers_of, has_ended
from tests.support.tiny_families import save_named_model
from tests.support.tiny_models import VOCAB_SIZE, edit_weights

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

SCORED = Sampling(temperature=0, logprobs=2)
SMALL_POOL = {"num_blocks": 40, "host_cache_gb": 0.05}


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = save_named_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **WIDE_SHAPE)
    return BuiltinKit(folder, block_size=16, max_num_tokens=64, max_batch_size=8)


def on_ranks(kit, size, role="decode", **options):
    return running(kit.spec(role, tensor_parallel_size=size, **options), ChildProcessClient)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engines(kit):
    """By size. The one of four ranks overlaps its steps and drafts, as on a GPU."""
    as_on_a_gpu = {"overlap": True, "speculative_tokens": 4, "expert_parallel_size": 2}
    async with contextlib.AsyncExitStack() as stack:
        yield {
            1: await stack.enter_async_context(running(kit.spec("decode"))),
            2: await stack.enter_async_context(on_ranks(kit, 2, **SMALL_POOL)),
            4: await stack.enter_async_context(on_ranks(kit, 4, **as_on_a_gpu)),
        }


def logprobs(response):
    return [entry.chosen for choice in response.choices for entry in choice.logprobs]


def mixed_requests(seed):
    short, long, other = random_prompts([5, 150, 40], VOCAB_SIZE, seed)
    sampled = Sampling(seed=1, n=3, logprobs=1, repetition_penalty=1.2, logit_bias=((70, 4.0),))
    guided = Sampling(seed=2, logprobs=1, guide=Guide("regex", "[a-f]{30}"))
    return [
        request(short, 24, SCORED),
        request(short * 6, 24, replace(SCORED, allowed_token_ids=tuple(short[:2]))),
        request(long, 12, replace(SCORED, prompt_logprobs=1)),
        request(other, 12, sampled),
        request(other, 12, guided),
    ]


@pytest.mark.parametrize("size", [2, 4])
async def test_answers_are_those_of_one_rank_and_keep_their_bits(engines, size):
    engine = engines[size]
    batched = await asyncio.gather(*(answer(engine, each) for each in mixed_requests(size)))
    for asked, response in zip(mixed_requests(size), batched, strict=True):
        expected = await answer(engines[1], asked)
        assert outcome(response) == outcome(expected)
        assert logprobs(response) == pytest.approx(logprobs(expected), abs=1e-3)
        await engine.clear_cache()
        assert (await answer(engine, asked)).choices == response.choices
    assert engine.info.numerics.exact and engine.info.numerics.tensor_parallel_size == size
    assert size == 2 or engine.load.speculative_tokens["accepted"] > 0


@pytest.mark.parametrize("source", [1, 2, 4])
@pytest.mark.parametrize("target", [1, 2, 4])
async def test_each_rank_pulls_its_own_heads(engines, source, target):
    prefill, decode = engines[source], engines[target]
    (prompt,) = random_prompts([90], VOCAB_SIZE, seed=10 * source + target)
    asked, batches = request(prompt, 12, SCORED), watch_batches(decode)
    ticket = await ticket_for(prefill, asked)
    # Another salt keeps an engine that pulls from itself from finding the prompt in its cache.
    response = await answer(decode, replace(asked, phase="decode", ticket=ticket, cache_salt="x"))
    expected = await answer(engines[1], asked)
    assert outcome(response) == outcome(expected)
    assert logprobs(response) == pytest.approx(logprobs(expected), abs=1e-3)
    if source == target:
        assert response.choices == (await answer(decode, asked)).choices
    await until_idle(prefill, decode)
    (report,) = (each for batch in batches for each in batch.transfers)
    layout = decode.info.layout
    head_bytes = 6 * 16 * 2 * layout.layers * layout.head_dim * 4
    assert (report.outcome, report.num_bytes) == ("ok", head_bytes * max(target, layout.kv_heads))


async def test_a_pull_does_not_count_if_one_ranks_part_fails(engines):
    prefill, decode = engines[4], engines[2]
    asked = request(*random_prompts([70], VOCAB_SIZE, seed=99), 12, SCORED)
    batches, ticket = watch_batches(decode), await ticket_for(prefill, asked)
    *others, last = ticket.lease.other_ranks  # only decode's rank 1 reads from the last
    lease = replace(
        ticket.lease, other_ranks=(*others, replace(last, word_address=last.word_address - 8))
    )
    response = await answer(
        decode, replace(asked, phase="decode", ticket=replace(ticket, lease=lease))
    )
    assert outcome(response) == outcome(await answer(engines[1], asked))
    await until_idle(prefill, decode)
    assert transfer_outcomes(batches) == ["recomputed"]


async def test_each_rank_keeps_its_share_in_the_host_cache(engines):
    engine, prompts = engines[2], random_prompts([500, 600], VOCAB_SIZE, seed=77)
    before = engine.load.host_copies["loaded"]
    first, _, again = [await answer(engine, request(prompts[i], 8, SCORED)) for i in (0, 1, 0)]
    assert again.choices == first.choices
    assert engine.load.host_copies["loaded"] - before > 20


async def test_ranks_listen_only_on_loopback(engines):
    leader = psutil.Process(engines[4].pid)
    sockets = [
        each for rank in (leader, *followers_of(leader.pid)) for each in rank.net_connections()
    ]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"} and sockets


@pytest.mark.parametrize(
    ("number", "is_busy", "words"),
    [
        (signal.SIGKILL, True, "rank 1 ended with signal SIGKILL"),
        (signal.SIGKILL, False, "rank 1 ended with signal SIGKILL"),
        (signal.SIGSTOP, True, "rank 1 has been frozen for 1 s"),
    ],
)
async def test_an_engine_ends_with_any_of_its_ranks(kit, engines, number, is_busy, words):
    async with on_ranks(kit, 2, engine_freeze_seconds=1) as engine:
        leader, (follower,) = psutil.Process(engine.pid), followers_of(engine.pid)
        asked = request(*random_prompts([70], VOCAB_SIZE, seed=number + is_busy), 4)
        batches, ticket = watch_batches(engines[1]), await ticket_for(engine, asked)
        if is_busy:
            streaming = asyncio.create_task(answer(engine, request([5, 6], 2000)))
            await until(lambda: engine.load.generated_tokens > 3)
        follower.send_signal(number)
        assert words in await asyncio.wait_for(engine.wait_ended(), 20)
        assert not is_busy or (await streaming).failure.kind == "engine_dead"
    assert has_ended(leader) and has_ended(follower)
    late = await answer(engines[1], replace(asked, phase="decode", ticket=ticket))
    assert outcome(late) == outcome(await answer(engines[1], asked))
    await until_idle(engines[1])
    assert transfer_outcomes(batches) == ["recomputed"]


async def test_ranks_outlive_a_signal_to_drain_but_not_rank_0(kit):
    async with on_ranks(kit, 2, "aggregated") as engine:
        (follower,) = followers_of(engine.pid)
        follower.send_signal(signal.SIGTERM)
        assert outcome(await answer(engine, request([5, 6])))
        follower.suspend()
        os.kill(engine.pid, signal.SIGKILL)
        await until(lambda: has_ended(follower))


@pytest.mark.parametrize("freezes", [False, True])
async def test_a_start_that_fails_names_the_cause_and_leaves_no_rank(tmp_path, freezes):
    folder = save_named_model(tmp_path, "llama")
    edit_weights(folder, lambda tensors: tensors.pop("model.norm.weight"))
    spec = BuiltinKit(folder).spec(tensor_parallel_size=2, engine_freeze_seconds=2)
    before = set(followers_of(os.getpid()))
    starting = asyncio.create_task(ChildProcessClient.start(spec))
    while not (new := set(followers_of(os.getpid())) - before):
        await asyncio.sleep(0.1)
    (follower,) = new
    if freezes:
        follower.suspend()
    with pytest.raises(
        StartError, match="rank 1 has been frozen" if freezes else "lack the tensor"
    ):
        await starting
    await until(lambda: has_ended(follower))
