"""Split requests."""

import asyncio
import socket

import pytest
from msgspec.structs import replace

from baton.contract import Guide, assemble
from tests.support.trtllm import CURRENT

pytestmark = pytest.mark.slow

SHORT_TIMEOUT = "--kv-transfer-timeout-seconds=0.2"
GUIDED = {"guide": Guide("regex", "[a-f]{3}-[0-9]{20}")}
BACKEND = "--guided-decoding-backend=llguidance"


@pytest.fixture
async def pair(start):
    return await start("prefill", BACKEND), await start("decode", BACKEND)


@pytest.mark.parametrize(
    "options",
    [{}, {"logprobs": 3}, GUIDED, {"stopping": {"max_tokens": 1}}, {"stopping": {"max_tokens": 2}}],
    ids=str,
)
async def test_split_equals_unsplit(pair, options):
    prefill, decode = pair
    split = await decode.finish(await prefill.ticket(**options), **options)
    await prefill.until_idle()
    whole = await decode.answer(**options)
    assert (split.choices, split.reason) == (whole.choices, "length")


@pytest.mark.parametrize("release", [CURRENT])
@pytest.mark.parametrize("runtime", ["auto", "CPP"])
async def test_a_transfer_is_counted_and_is_no_cache_hit(start, runtime):
    config = {"transceiver_runtime": runtime}
    prefill = await start("prefill", cache_transceiver_config=config)
    decode = await start("decode", cache_transceiver_config=config)
    responses = [
        await decode.finish(await prefill.ticket(logprobs=1), logprobs=1) for _ in range(2)
    ]
    assert [response.cached_tokens for response in responses] == [0, 32]
    assert prefill.client.load.prompt_tokens == {"computed": 48, "cached": 32, "transferred": 0}
    assert decode.client.load.prompt_tokens == {"computed": 0, "cached": 0, "transferred": 80}
    reports = [report for batch in decode.batches for report in batch.transfers]
    assert [(r.outcome, r.num_bytes, r.seconds) for r in reports] == [("ok", 40 * 64, 40e-6)] * 2


@pytest.mark.parametrize("release", [CURRENT])
async def test_a_seed_gives_the_unsplit_answer_by_not_transferring(pair):
    prefill, decode = pair
    seeded = {"temperature": 2, "seed": 3}
    ticket = await prefill.ticket(**seeded)
    await prefill.until_idle()
    tokens = (await decode.finish(ticket, **seeded)).choices[0].token_ids
    assert tokens == await decode.tokens(**seeded) and tokens[0] == ticket.first_tokens[0].token_id
    assert decode.outcomes == ["recomputed"]


@pytest.mark.parametrize("others", [(), (0,)])
async def test_a_first_token_that_stops_leaves_no_blocks_held(pair, others):
    prefill, decode = pair
    first = (await decode.tokens())[0]
    stopping = {"stop_token_ids": (*others, first)}
    response = await prefill.answer(stopping=stopping, request={"phase": "prefill"})
    assert (response.ticket is None) == (not others)
    if response.ticket is not None:
        response = await decode.finish(response.ticket, stopping=stopping)
    assert (response.choices[0].token_ids, response.reason) == ((first,), "stop")
    await prefill.until_idle()


async def test_several_choices_are_refused_and_free_the_ticket(pair):
    prefill, decode = pair
    refused = await prefill.answer(n=2, request={"phase": "prefill"})
    for response in (refused, await decode.finish(await prefill.ticket(), n=2)):
        assert response.failure.kind == "invalid_request" and "n is 2" in response.failure.message
    await prefill.until_idle()


async def test_the_first_token_does_not_wait_and_an_abort_does(pair):
    prefill, decode = pair
    ticket = await prefill.ticket()
    decode.fake.transfers_paused = True
    stream = decode.resume(ticket, stopping={"max_tokens": 2000})
    first = await asyncio.wait_for(anext(stream), 10)
    assert first.token_ids == (ticket.first_tokens[0].token_id,)
    assert decode.client.load.requests["transferring"] == 1
    await decode.until(lambda: decode.fake.sequences)
    (sequence,) = decode.fake.sequences
    stream.abort()
    assert (await asyncio.wait_for(assemble(stream), 10)).reason == "cancelled"
    await decode.tokens()  # the adapter has had time to abort too early
    decode.fake.transfers_paused = False
    await prefill.until_idle()
    await decode.until_idle()
    assert sequence.aborted and decode.outcomes == ["cancelled"]


async def test_an_abort_that_overtakes_the_request_frees_the_ticket(pair):
    prefill, decode = pair
    decode.resume(await prefill.ticket()).abort()
    await prefill.until_idle()
    await decode.until_idle()


async def test_release_pulls_once_and_only_on_decode(pair):
    prefill, decode = pair
    salted = await prefill.answer(request={"phase": "prefill", "cache_salt": "tenant"})
    for adapter in (prefill, decode, decode):
        adapter.client.release(salted.ticket)
    await prefill.until_idle()
    await decode.until_idle()
    assert (len(prefill.calls), len(decode.calls)) == (1, 1)
    assert decode.client.load.generated_tokens == 0


@pytest.mark.parametrize("options", [{}, GUIDED, {"frequency_penalty": 2}], ids=str)
async def test_a_failed_transfer_is_computed_locally(start, options, caplog):
    args = {"sampler_type": "TRTLLMSampler"}  # the older release's sampler with penalties
    prefill, decode = [
        await start(r, SHORT_TIMEOUT, BACKEND, **args) for r in ("prefill", "decode")
    ]
    options = options | {"stopping": {"max_tokens": 20}}
    ticket = await prefill.ticket(**options)
    await prefill.until_idle()  # it has expired
    response = await decode.finish(ticket, **options)
    assert decode.outcomes == ["recomputed"] and "kv cache transfer" in caplog.text
    assert decode.client.load.prompt_tokens == {"computed": 40, "cached": 0, "transferred": 0}
    assert response.choices[0].token_ids == await decode.tokens(**options)


async def test_a_failed_transfer_is_an_error_where_the_prompt_does_not_fit(start):
    prefill = await start("prefill", SHORT_TIMEOUT)
    decode = await start("decode", SHORT_TIMEOUT, max_num_tokens=16)
    assert (await decode.finish(await prefill.ticket())).reason == "length"
    ticket = await prefill.ticket()
    await prefill.until_idle()
    failure = (await decode.finish(ticket)).failure
    assert failure.kind == "internal" and "enable_chunked_prefill is off" in failure.message


@pytest.mark.parametrize(
    ("engine_args", "difference"),
    [
        ({"kv_cache_config": {"tokens_per_block": 16}}, "block_size is 32 here and 16 there"),
        ({"kv_cache_config": {"dtype": "fp8"}}, "dtype is 'float32' here and 'fp8' there"),
        ({"cache_transceiver_config": {"backend": "UCX"}}, "over UCX"),
    ],
)
async def test_another_layout_is_never_pulled(start, engine_args, difference, caplog):
    prefill, decode = await start("prefill", **engine_args), await start("decode")
    for _ in range(2):
        response = await decode.finish(await prefill.ticket())
        assert response.choices[0].token_ids == await decode.tokens()
    assert decode.outcomes == ["recomputed"] * 2
    assert len(prefill.fake.transceiver.held) == 2
    assert caplog.text.count(difference) == 1


async def test_a_used_broken_or_foreign_ticket_is_not_pulled(pair):
    prefill, decode = pair
    ticket = await prefill.ticket()
    expected = (await decode.finish(ticket)).choices
    foreign = await prefill.ticket(range(60, 100))
    for bad in (ticket, replace(ticket, engine_state=b"\xc1"), foreign):
        assert (await decode.finish(bad)).choices == expected
    assert decode.outcomes == ["ok", *["recomputed"] * 3]
    await prefill.until_idle()


@pytest.mark.parametrize("flags", [(), ("--tensor-parallel-size=2",)], ids=str)
async def test_a_ticket_is_pending_until_its_blocks_have_been_pulled(start, flags):
    prefill, decode = await start("prefill", *flags), await start("decode")
    first, second = await prefill.ticket(), await prefill.ticket(range(60, 100))
    assert prefill.client.load.pending_handoffs == 2
    await decode.finish(first)
    await prefill.until(lambda: prefill.client.load.blocks.get("active") == 2)
    assert prefill.client.load.pending_handoffs
    await decode.finish(second, range(60, 100))
    await prefill.until(lambda: not prefill.client.load.pending_handoffs)
    assert prefill.client.load.blocks["active"] == 0
    assert [step.batch_size for step in prefill.steps] == [1, 1]


async def test_a_ticket_whose_statistics_were_lost_is_still_pending(start):
    prefill = await start("prefill")
    prefill.fake.failing_calls, prefill.fake.failing_calls_consume = 10**6, True
    await prefill.ticket()
    await prefill.until(lambda: not prefill.fake.stats)
    prefill.fake.failing_calls = 0
    await prefill.until(lambda: prefill.client.load.blocks["active"] == 2)
    assert prefill.client.load.pending_handoffs == 1


async def test_without_statistics_a_ticket_is_pending_until_its_timeout(start):
    prefill = await start("prefill", "--no-publish-metrics", "--kv-transfer-timeout-seconds=0.5")
    await prefill.ticket()
    assert prefill.client.load.pending_handoffs == 1
    await prefill.until(lambda: not prefill.client.load.pending_handoffs)
    await prefill.until_idle()


@pytest.mark.parametrize("release", [CURRENT])
async def test_a_prefill_worker_that_died_before_first_contact_stalls_nobody(pair, caplog):
    prefill, decode = pair
    ticket, unwanted = await prefill.ticket(), await prefill.ticket()
    await prefill.client.close()
    decode.client.release(unwanted)
    response = await decode.finish(ticket)
    assert response.choices[0].token_ids == await decode.tokens()
    assert decode.outcomes == ["recomputed"] and "does not answer at tcp://" in caplog.text


@pytest.mark.parametrize("release", [CURRENT])
async def test_a_frozen_prefill_worker_is_not_contacted(pair):
    prefill, decode = pair
    with socket.create_server(("127.0.0.1", 0)) as frozen:  # the kernel still accepts for it
        prefill.fake.transceiver._endpoint = f"tcp://127.0.0.1:{frozen.getsockname()[1]}"
        response = await decode.finish(await prefill.ticket())
    assert response.choices[0].token_ids == await decode.tokens()
    assert decode.outcomes == ["recomputed"]


async def test_a_transfer_that_the_engine_never_gives_up_is_computed_locally(start, caplog):
    prefill, decode = await start("prefill", SHORT_TIMEOUT), await start("decode", SHORT_TIMEOUT)
    decode.fake.transceiver._timeout = float("inf")
    ticket = await prefill.ticket()
    await prefill.until_idle()
    response = await decode.finish(ticket)
    assert response.choices[0].token_ids == await decode.tokens()
    assert decode.outcomes == ["recomputed"] and "has not ended in 0.4 s" in caplog.text
    await decode.until_idle()
    assert decode.fake.violations.pop() == "a generation-only request was aborted before its output"
