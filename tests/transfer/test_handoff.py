"""Real engines and real NIXL: what moves, and what happens when a pull cannot be trusted."""

import asyncio
import logging
import os
import signal
import threading

import pytest
from msgspec.structs import replace

from baton.contract import ChildProcessClient, Sampling, assemble
from baton.engines.builtin import handoff
from tests.support.engines import (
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
from tests.support.tiny_models import VOCAB_SIZE, save_tiny_model

BLOCK = 32
BLOCK_BYTES = 2 * 2 * 2 * BLOCK * 16 * 4
PROMPT, OTHER_PROMPT = random_prompts([100, 100], VOCAB_SIZE)
HELD_PROMPT = (9, 9, 9)

step_may_end = threading.Event()


def hold_the_step(info):
    """A logits processor that keeps the engine inside one model step."""
    return lambda prompt, output, logits: prompt == HELD_PROMPT and step_may_end.wait(20)


@pytest.fixture
def kit(tiny_model):
    return BuiltinKit(tiny_model)


@pytest.fixture
async def whole(kit):
    async with running(kit.spec()) as engine:
        yield engine


@pytest.fixture
async def prefill(kit):
    async with running(kit.spec("prefill")) as engine:
        yield engine


@pytest.fixture
async def decode(kit):
    async with running(kit.spec("decode", transfer_timeout_seconds=1)) as engine:
        yield engine


@pytest.fixture
async def held_decode(kit):
    """A decode engine that stays in one step until `step_may_end`."""
    step_may_end.clear()
    spec = kit.spec("decode", logits_processors=[f"{__name__}:hold_the_step"])
    async with running(spec) as engine:
        engine.submit(request(HELD_PROMPT, 1))
        await until(lambda: engine.load.requests.get("running"))
        yield engine
        step_may_end.set()


def continued(asked, ticket):
    return replace(asked, phase="decode", ticket=ticket)


def warnings(caplog):
    return [
        each.getMessage()
        for each in caplog.records
        if each.name == handoff.__name__ and each.levelno >= logging.WARNING
    ]


async def test_only_the_missing_blocks_move(whole, prefill, decode):
    batches = watch_batches(decode)
    for prompt in (PROMPT, PROMPT + OTHER_PROMPT, PROMPT[: 2 * BLOCK]):
        asked = request(prompt)
        split = await split_answer(prefill, decode, asked)
        assert outcome(split) == outcome(await answer(whole, asked))
    await until_idle(prefill, decode)
    moved = [report.num_bytes // BLOCK_BYTES for batch in batches for report in batch.transfers]
    assert moved == [4, 7 - 3, 0]
    assert decode.load.prompt_tokens == {"computed": 0, "cached": 96 + 64, "transferred": 100 + 104}


async def test_choices_share_one_transfer(whole, prefill, decode):
    asked, batches = request(PROMPT, 8, Sampling(seed=3, n=4)), watch_batches(decode)
    assert outcome(await split_answer(prefill, decode, asked)) == outcome(
        await answer(whole, asked)
    )
    assert [each.num_bytes for batch in batches for each in batch.transfers] == [4 * BLOCK_BYTES]
    assert (prefill.load.prompt_tokens["computed"], decode.load.prompt_tokens["computed"]) == (
        100,
        0,
    )


async def test_an_engine_takes_its_own_ticket(whole, prefill):
    asked = request(PROMPT)
    own = await split_answer(prefill, prefill, asked)
    assert outcome(own) == outcome(await answer(whole, asked))
    await until_idle(prefill)


async def test_the_first_token_does_not_wait_for_a_step(prefill, held_decode):
    asked = request(PROMPT)
    ticket = await ticket_for(prefill, asked)
    first = await asyncio.wait_for(anext(held_decode.submit(continued(asked, ticket))), 10)
    assert first.token_ids == (ticket.first_tokens[0].token_id,)
    assert held_decode.load.generated_tokens == 0  # the held step has not ended


async def test_a_waiting_request_keeps_its_lease(kit, held_decode):
    async with running(kit.spec("prefill", lease_seconds=1.5)) as prefill:
        asked, batches = request(PROMPT), watch_batches(held_decode)
        stream = held_decode.submit(continued(asked, await ticket_for(prefill, asked)))
        await ticket_for(prefill, request(OTHER_PROMPT))
        assert prefill.load.blocks["leased"] == 8
        await until(lambda: prefill.load.blocks["leased"] == 4)  # the later, unclaimed one expired
        assert prefill.load.totals["expired_leases"] == 1
        step_may_end.set()
        assert (await assemble(stream)).reason == "length"
        assert transfer_outcomes(batches) == ["ok"]


async def test_a_pull_after_its_lease_is_thrown_away(kit, whole, decode, caplog):
    async with running(kit.spec("prefill", lease_seconds=0.05, num_blocks=4)) as prefill:
        batches = watch_batches(decode)
        for prompt in (PROMPT, PROMPT[::-1]):
            asked = request(prompt)
            stale = await ticket_for(prefill, asked)
            overwriting = await ticket_for(prefill, request(OTHER_PROMPT))
            assert set(overwriting.lease.blocks) == set(stale.lease.blocks)
            response = await answer(decode, continued(asked, stale))
            assert outcome(response) == outcome(await answer(whole, asked))
    assert transfer_outcomes(batches) == ["recomputed"] * 2
    assert decode.load.prompt_tokens == {"computed": 200, "cached": 0, "transferred": 0}
    (warning,) = warnings(caplog)
    assert "lease had ended" in warning


@pytest.mark.slow
async def test_a_frozen_then_dead_peer(kit, whole, decode, caplog):
    async with running(kit.spec("prefill"), ChildProcessClient) as prefill:
        batches = watch_batches(decode)
        frozen, dead, bystander = request(PROMPT), request(OTHER_PROMPT), request([5, 6], 30)
        tickets = [await ticket_for(prefill, each) for each in (frozen, dead)]
        os.kill(prefill.pid, signal.SIGSTOP)
        try:
            stalled = decode.submit(continued(frozen, tickets[0]))
            assert outcome(await answer(decode, bystander)) == outcome(
                await answer(whole, bystander)
            )
            assert outcome(await assemble(stalled)) == outcome(await answer(whole, frozen))
            assert decode.load.blocks["active"] == 4  # the read that timed out may still land
        finally:
            os.kill(prefill.pid, signal.SIGKILL)
        await prefill.wait_ended()
        await until_idle(decode)
        response = await answer(decode, continued(dead, tickets[1]))
    assert outcome(response) == outcome(await answer(whole, dead))
    assert transfer_outcomes(batches) == ["recomputed"] * 2
    timed_out, unreadable = warnings(caplog)
    assert "did not answer within 1 s" in timed_out
    assert "could not be read" in unreadable
    await until_idle(decode)


@pytest.mark.parametrize("field", ["model", "dtype", "block_size"])
async def test_a_mismatched_peer_is_named_and_not_read(kit, whole, decode, tmp_path, caplog, field):
    value = {"dtype": "bfloat16", "block_size": 16}.get(field) or save_tiny_model(tmp_path, seed=1)
    async with running(kit.spec("prefill", **{field: value})) as prefill:
        asked = request(PROMPT)
        response = await split_answer(prefill, decode, asked)
        await until_idle(prefill, decode)
    assert outcome(response) == outcome(await answer(whole, asked))
    assert decode.load.prompt_tokens["computed"] == 100
    (warning,) = warnings(caplog)
    assert f"differs from this one: {field} is" in warning


async def test_a_ticket_that_points_outside_the_peers_pool_is_recomputed(whole, prefill, decode):
    asked, batches = request(PROMPT), watch_batches(decode)
    ticket = await ticket_for(prefill, asked)
    beyond = replace(ticket, lease=replace(ticket.lease, blocks=(0, 1, 2, 10**6)))
    response = await answer(decode, continued(asked, beyond))
    assert outcome(response) == outcome(await answer(whole, asked))
    await split_answer(prefill, decode, request(OTHER_PROMPT))
    assert transfer_outcomes(batches) == ["recomputed", "ok"]
    await until_idle(prefill, decode)


@pytest.mark.slow
async def test_a_stuck_read_that_leaves_no_room_holds_up_nobody_else(kit):
    async with (
        running(kit.spec("prefill"), ChildProcessClient) as prefill,
        running(kit.spec("decode", num_blocks=6, transfer_timeout_seconds=0.2)) as decode,
    ):
        asked = request(PROMPT)
        ticket = await ticket_for(prefill, asked)
        os.kill(prefill.pid, signal.SIGSTOP)
        try:
            stuck = await asyncio.wait_for(answer(decode, continued(asked, ticket)), 10)
            assert stuck.failure.kind == "overloaded"
            assert (await asyncio.wait_for(answer(decode, request([5])), 10)).reason == "length"
        finally:
            os.kill(prefill.pid, signal.SIGCONT)
        await until_idle(decode)
