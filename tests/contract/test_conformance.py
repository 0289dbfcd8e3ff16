"""What every engine must do behind the contract, through either client."""

import asyncio
from dataclasses import dataclass

import pytest
import pytest_asyncio
from msgspec.structs import replace

from baton.contract import (
    BlocksRemoved,
    BlocksStored,
    ChildProcessClient,
    End,
    EngineClient,
    Guide,
    InProcessClient,
    Sampling,
    Tokens,
    ticket_from_text,
    ticket_to_text,
)
from tests.support.engines import (
    GREEDY,
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    ticket_for,
    transfer_outcomes,
    until,
    until_idle,
    watch_batches,
)
from tests.support.paged import random_prompts
from tests.support.trtllm import EVERY_RELEASE, TrtllmKit

pytestmark = pytest.mark.asyncio(loop_scope="module")

BLOCK = 32
CONTEXT = 1024
LIMITS = {"block_size": BLOCK, "num_blocks": 64, "max_seq_len": CONTEXT, "max_batch_size": 8}
ENGINES = ["builtin", *(f"trtllm-{release}" for release in EVERY_RELEASE)]
CLIENTS = {"in-process": InProcessClient, "child-process": ChildProcessClient}

_prompt_seeds = iter(range(10**6))


def new_prompt(length):
    """One that no cache holds."""
    return random_prompts([length], 250, next(_prompt_seeds))[0]


def kit_for(engine, folder):
    if engine == "builtin":
        return BuiltinKit(folder)
    return TrtllmKit(engine.removeprefix("trtllm-"), folder)


@dataclass
class Engines:
    whole: EngineClient
    prefill: EngineClient
    decode: EngineClient

    async def split(self, asked):
        return await split_answer(self.prefill, self.decode, asked)


def pairing(engine, client):
    """A child process takes seconds to start, and each pairing needs three engines."""
    is_slow = client == "child-process" and engine != "builtin"
    return pytest.param((engine, client), marks=[pytest.mark.slow] if is_slow else [])


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[pairing(engine, client) for engine in ENGINES for client in CLIENTS],
    ids="-".join,
)
async def started(request, tiny_model):
    kit, client = kit_for(request.param[0], tiny_model), CLIENTS[request.param[1]]
    async with (
        running(kit.spec("aggregated", **LIMITS), client) as whole,
        running(kit.spec("prefill", **LIMITS), client) as prefill,
        running(kit.spec("decode", **LIMITS), client) as decode,
    ):
        yield Engines(whole, prefill, decode)


@pytest_asyncio.fixture(loop_scope="module")
async def engines(started):
    """Every test also shows that nothing stays held, and that no frame came twice or late."""
    yield started
    clients = started.whole, started.prefill, started.decode
    await until_idle(*clients)
    assert not any(client.dropped_frames for client in clients)


async def frames_of(stream):
    return [frame async for frame in stream]


async def test_info_states_the_limits(engines):
    info = engines.whole.info
    assert (info.layout.block_size, info.max_seq_len, info.max_batch_size) == (BLOCK, CONTEXT, 8)
    assert engines.prefill.info.layout == engines.decode.info.layout


@pytest.mark.parametrize("max_tokens", [1, 2, 40])
async def test_deltas_then_one_terminal_frame(engines, max_tokens):
    *deltas, last = await frames_of(engines.whole.submit(request(new_prompt(20), max_tokens)))
    assert all(isinstance(frame, Tokens) for frame in deltas)
    assert sum(len(frame.token_ids) for frame in deltas) == max_tokens
    assert [frame.finish for frame in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert last == End(last.request_id, len(deltas), "length")


async def test_without_max_tokens_the_answer_fills_the_context(engines):
    response = await answer(engines.whole, request(new_prompt(CONTEXT - 5), None))
    assert [(len(ids), finish) for ids, finish in outcome(response)] == [(5, "length")]


@pytest.mark.parametrize("place", [0, 3])
async def test_a_stop_token_ends_the_answer_and_is_part_of_it(engines, place):
    prompt = new_prompt(20)
    [(free, _)] = outcome(await answer(engines.whole, request(prompt)))
    asked = request(prompt, stop=[free[place]])
    expected = [(free[: free.index(free[place]) + 1], "stop")]
    for response in (await answer(engines.whole, asked), await engines.split(asked)):
        assert (outcome(response), response.reason) == (expected, "stop")


async def test_a_batch_answers_like_its_requests_alone(engines):
    requests = [request(new_prompt(5 + 17 * index), 5 + index) for index in range(20)]
    together = await asyncio.gather(*(answer(engines.whole, each) for each in requests))
    alone = [await answer(engines.whole, each) for each in requests]
    assert list(map(outcome, together)) == list(map(outcome, alone))


async def test_a_seed_fixes_a_sample(engines):
    prompt = new_prompt(20)
    first, again, other = [
        outcome(await answer(engines.whole, request(prompt, 16, Sampling(seed=seed))))
        for seed in (1, 1, 2)
    ]
    assert first == again != other


async def test_each_choice_ends_before_the_request_does(engines):
    response = await answer(engines.whole, request(new_prompt(20), 6, Sampling(seed=1, n=3)))
    assert [(len(ids), finish) for ids, finish in outcome(response)] == [(6, "length")] * 3
    assert len(set(outcome(response))) == 3


async def test_abort_ends_in_cancelled(engines):
    streams = [engines.whole.submit(request(new_prompt(20), 1000)) for _ in range(12)]
    await anext(streams[0])
    for stream in streams:  # some run, and some still wait
        stream.abort()
        stream.abort()
    for stream in streams:
        frames = await frames_of(stream)
        assert [frame.reason for frame in frames if isinstance(frame, End)] == ["cancelled"]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (request([]), "0 tokens"),
        (request([5] * CONTEXT, None), f"context holds {CONTEXT}"),
        (request([5] * 1000, 25), "1000 tokens and the answer needs 25"),
        (request([5, 10**7]), "token id 10000000"),
        (request([5], 0), "max_tokens is 0"),
        (request([5], 4, Sampling(top_p=1.5)), "top_p is 1.5"),
        (request([5], phase="decode"), "ticket"),
        (request([5], 4, Sampling(banned_sequences=((5, 6),) * 3000)), "6000 tokens; the limit"),
        (request([5], 4, Sampling(guide=Guide("regex", "a?" * 5000))), "10000 characters"),
    ],
    ids=[
        "empty",
        "full",
        "too-long",
        "vocabulary",
        "no-tokens",
        "range",
        "no-ticket",
        "bans",
        "guide",
    ],
)
async def test_a_bad_request_fails_alone(engines, asked, words):
    neighbour = engines.whole.submit(request(new_prompt(20)))
    response = await answer(engines.whole, asked)
    assert (response.reason, response.failure.kind) == ("error", "invalid_request")
    assert words in response.failure.message
    assert (await frames_of(neighbour))[-1].reason == "length"


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 700])
@pytest.mark.parametrize("max_tokens", [1, 2, 12])
async def test_split_equals_unsplit(engines, length, max_tokens):
    asked = request(new_prompt(length), max_tokens, replace(GREEDY, logprobs=2))
    split, whole = await engines.split(asked), await answer(engines.whole, asked)
    assert (outcome(split), split.reason) == (outcome(whole), whole.reason)
    assert split.cached_tokens == whole.cached_tokens == 0
    assert len(split.choices[0].logprobs) == max_tokens
    for ours, theirs in zip(split.choices[0].logprobs, whole.choices[0].logprobs, strict=True):
        assert ours.chosen == pytest.approx(theirs.chosen, abs=1e-3)
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-3)


async def test_a_ticket_survives_as_text_and_its_prompt_is_transferred(engines):
    asked, batches = request(new_prompt(100)), watch_batches(engines.decode)
    before = engines.decode.load.prompt_tokens
    ticket = ticket_from_text(ticket_to_text(await ticket_for(engines.prefill, asked)))
    response = await answer(engines.decode, replace(asked, phase="decode", ticket=ticket))
    assert response.choices[0].token_ids[0] == ticket.first_tokens[0].token_id
    await until(lambda: engines.decode.load.prompt_tokens != before)
    grown = {
        name: count - before[name] for name, count in engines.decode.load.prompt_tokens.items()
    }
    assert {name: count for name, count in grown.items() if count} == {"transferred": 100}
    assert transfer_outcomes(batches) == ["ok"]


async def test_a_foreign_ticket_is_not_trusted(engines):
    asked, batches = request(new_prompt(100)), watch_batches(engines.decode)
    ticket = await ticket_for(engines.prefill, asked)
    wrong_token = replace(ticket.first_tokens[0], token_id=ticket.first_tokens[0].token_id ^ 1)
    foreign = replace(
        ticket, layout=replace(ticket.layout, model="another"), first_tokens=(wrong_token,)
    )
    response = await answer(engines.decode, replace(asked, phase="decode", ticket=foreign))
    assert outcome(response) == outcome(await answer(engines.whole, asked))
    assert transfer_outcomes(batches) == ["recomputed"]
    engines.decode.release(ticket)


async def test_an_unused_ticket_gives_its_blocks_back(engines):
    released, aborted = request(new_prompt(100)), request(new_prompt(100), 500)
    engines.decode.release(await ticket_for(engines.prefill, released))
    ticket = await ticket_for(engines.prefill, aborted)
    stream = engines.decode.submit(replace(aborted, phase="decode", ticket=ticket))
    stream.abort()
    assert (await frames_of(stream))[-1].reason == "cancelled"
    await until_idle(engines.prefill)


async def test_a_repeated_prompt_reports_its_cached_blocks(engines):
    asked = request(new_prompt(3 * BLOCK + 5))
    for ask in (lambda each: answer(engines.whole, each), engines.split):
        cold, warm = await ask(asked), await ask(asked)
        assert cold.cached_tokens == 0
        assert 3 * BLOCK <= warm.cached_tokens < len(asked.prompt)
        assert outcome(cold) == outcome(warm)
        assert (await ask(replace(asked, cache_salt="tenant"))).cached_tokens == 0


async def test_kv_events_follow_the_cache(engines):
    batches, prompt = watch_batches(engines.whole), new_prompt(2 * BLOCK + 5)

    def events(kind):
        return [each for batch in batches for each in batch.kv_events if isinstance(each, kind)]

    await answer(engines.whole, request(prompt, 2))
    await until(
        lambda: any(e.token_ids == tuple(prompt[: 2 * BLOCK]) for e in events(BlocksStored))
    )
    stored = next(e for e in events(BlocksStored) if e.token_ids == tuple(prompt[: 2 * BLOCK]))
    assert (len(stored.block_hashes), stored.parent_hash) == (2, None)
    for _ in range(3):  # more than the pool holds
        await answer(engines.whole, request(new_prompt(1000), 2))
    await until(
        lambda: (
            set(stored.block_hashes) <= {h for e in events(BlocksRemoved) for h in e.block_hashes}
        )
    )
    hashes = [each for event in events(BlocksStored) for each in event.block_hashes]
    assert all(-(2**63) <= each < 2**63 for each in hashes)


async def test_counters_add_up_and_leave_probes_out(engines):
    client = engines.whole
    before = client.load
    for probed in (engines.whole, engines.prefill, engines.decode):
        assert (await answer(probed, request([1], 1, probe=True))).reason == "length"
    await answer(client, request(new_prompt(50), 7))
    await until(lambda: client.load.generated_tokens >= before.generated_tokens + 7)
    assert client.load.generated_tokens == before.generated_tokens + 7
    assert sum(client.load.prompt_tokens.values()) == sum(before.prompt_tokens.values()) + 50


async def test_timings_cover_each_request_and_no_probe(engines):
    client = engines.whole
    batches = watch_batches(client)

    def reported(field):
        return [each for batch in batches for each in getattr(batch, field)]

    await asyncio.gather(*(answer(client, request(new_prompt(20), 30)) for _ in range(12)))
    await until(lambda: sum(step.batch_size for step in reported("steps")) >= 12 * 30)
    assert 1 < max(step.batch_size for step in reported("steps")) <= LIMITS["max_batch_size"]
    assert all(step.seconds > 0 for step in reported("steps"))
    assert len(reported("queue_seconds")) == 12
    await until_idle(client)
    batches.clear()
    await answer(client, request([1], 1, probe=True))
    assert reported("steps") == reported("queue_seconds") == []


async def test_evictions_are_counted(engines):
    before = engines.whole.load.totals.get("evictions", 0)
    for _ in range(3):  # half as much again as the pool holds
        await answer(engines.whole, request(new_prompt(1000), 2))
    await until(lambda: engines.whole.load.totals.get("evictions", 0) >= before + 3 * 31 - 64)


async def test_a_cache_is_cleared_or_else_left_alone_with_a_reason(engines):
    asked, batches = request(new_prompt(3 * BLOCK + 5)), watch_batches(engines.whole)
    cold = await answer(engines.whole, asked)
    await until(lambda: any(batch.kv_events for batch in batches))
    await until_idle(engines.whole)
    batches.clear()
    cleared = await engines.whole.clear_cache()
    events = [event for batch in batches for event in batch.kv_events]
    removed = [h for e in events if isinstance(e, BlocksRemoved) for h in e.block_hashes]
    again = await answer(engines.whole, asked)
    assert outcome(again) == outcome(cold)
    if cleared.refusal is None:
        assert (len(removed), again.cached_tokens) == (cleared.evicted_blocks, 0)
        assert cleared.evicted_blocks >= 3
    else:
        assert engines.whole.info.layout.engine != "builtin"
        assert (cleared.evicted_blocks, again.cached_tokens) == (0, 3 * BLOCK)


async def test_an_idle_engine_has_a_heartbeat_and_no_step_due(engines):
    client, before = engines.whole, engines.whole.heartbeats
    await until(lambda: client.heartbeats > before and client.progress is None)


@pytest.mark.parametrize("engine", ENGINES)
async def test_closing_ends_every_open_request(engine, tiny_model):
    async with running(kit_for(engine, tiny_model).spec("aggregated", **LIMITS)) as client:
        stream = client.submit(request(new_prompt(20), 1000))
        await anext(stream)
    for each in (stream, client.submit(request([5]))):
        assert (await frames_of(each))[-1].failure.kind == "engine_dead"
