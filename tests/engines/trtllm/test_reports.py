"""KV events, load and the engine's own metrics."""

import asyncio

import pytest

from baton.contract import BlocksRemoved, BlocksStored, StepLoad, assemble
from baton.engines.trtllm.kv_events import EventTranslator
from tests.support.trtllm import CURRENT, LEGACY

pytestmark = pytest.mark.slow


def stored(adapter):
    return [event for event in adapter.events if isinstance(event, BlocksStored)]


def index_of(events):
    """The blocks that a router would believe in. An orphan or a stray removal fails."""
    index = {}
    for event in events:
        if isinstance(event, BlocksRemoved):
            for block_hash in event.block_hashes:
                del index[block_hash]
            continue
        assert event.parent_hash is None or event.parent_hash in index
        assert len(event.token_ids) == 32 * len(event.block_hashes)
        index.update(dict.fromkeys(event.block_hashes))
    return index


async def test_events_give_the_router_exactly_the_whole_blocks(start):
    adapter = await start("aggregated", "--num-kv-blocks=8")
    for first in range(3, 13):
        await adapter.tokens(range(first, first + 70), {"max_tokens": 40})
    await adapter.until(lambda: len(stored(adapter)) == 20 and not adapter.fake.events)
    await adapter.until(lambda: len(index_of(adapter.events)) <= 6)
    assert stored(adapter)[0].token_ids == tuple(range(3, 67))
    hashes = [block_hash for event in stored(adapter) for block_hash in event.block_hashes]
    assert -(2**63) <= min(hashes) < 0 < max(hashes) < 2**63
    assert {h % 2**64 for h in index_of(adapter.events)} <= set(adapter.fake.pools[0]._reusable)


async def test_salts_are_published_and_probes_are_not(start):
    adapter = await start()
    await adapter.tokens(range(100, 170), request={"probe": True})
    assert adapter.client.load.generated_tokens == 0
    assert not any(adapter.client.load.prompt_tokens.values())
    await adapter.tokens(range(60), request={"cache_salt": "tenant"})
    await adapter.until(lambda: len(stored(adapter)) >= 2)
    assert [event.cache_salt for event in stored(adapter)] == ["tenant", "tenant"]
    assert (await adapter.answer(range(100, 170))).cached_tokens == 0


async def test_lost_events_are_reported(start, caplog):
    adapter = await start(kv_cache_config={"event_buffer_max_size": 2})
    await adapter.until(lambda: not adapter.fake.events)
    await adapter.tokens()
    await adapter.until(lambda: "raise kv_cache_config.event_buffer_max_size" in caplog.text)


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"block_hash": "ab12", "tokens": [{"token_id": 1}] * 2}, "not a 64-bit integer"),
        ({"block_hash": 1, "tokens": [{"token_id": 1}] * 3}, "the block size is 2"),
    ],
)
def test_events_that_would_mislead_the_router_fail_loudly(block, cause):
    data = {"type": "stored", "parent_hash": None, "blocks": [block]}
    with pytest.raises(ValueError, match=cause):
        list(EventTranslator(2).translate([{"event_id": 0, "data": data}]))


async def test_held_blocks_show_in_the_load(start):
    adapter = await start("prefill", "--num-kv-blocks=10")
    await adapter.ticket()
    await adapter.until(lambda: adapter.client.load.blocks == {"free": 8, "active": 2})
    assert adapter.client.load.used_blocks_by_rank == (2,)


@pytest.mark.parametrize("release", [CURRENT])
async def test_attention_dp_ranks_are_addressed_and_reported_apart(start):
    adapter = await start("prefill", "--tensor-parallel-size=2", "--enable-attention-dp")
    assert adapter.client.info.data_parallel_size == 2
    await adapter.answer(request={"phase": "prefill", "dp_rank": 1})
    assert adapter.calls[-1]["scheduling_params"].attention_dp_relax is False
    await adapter.until(lambda: adapter.client.load.used_blocks_by_rank == (0, 2))
    await adapter.until(lambda: [event.dp_rank for event in stored(adapter)] == [1])


async def test_what_the_engine_does_not_tell_is_left_out(start):
    adapter = await start(enable_iter_perf_stats=False)
    await adapter.tokens()
    assert (adapter.client.load.blocks, adapter.client.load.used_blocks_by_rank) == ({}, ())


async def test_the_engines_own_series_carry_its_prefix(start):
    adapter, _ = await start(), await start()  # two collectors in one process
    await adapter.tokens(request={"probe": True})
    await adapter.tokens()

    def series():
        texts = [batch.native_metrics for batch in adapter.batches if batch.native_metrics]
        return [line for line in "".join(texts[-1:]).splitlines() if not line.startswith("#")]

    await adapter.until(lambda: any("request_success_total{" in line for line in series()))
    assert all(line.startswith("trtllm_") for line in series())
    assert [line[-4:] for line in series() if "request_success_total{" in line] == [" 1.0"]


V2 = {"use_kv_cache_manager_v2": True}


def salts_by_first_token(adapter):
    """Of the published chains, by the first token of their second block."""
    return {event.token_ids[32]: event.cache_salt for event in stored(adapter)}


@pytest.fixture(params=[(CURRENT, {}), (CURRENT, V2), (LEGACY, {})], ids=["v1", "v2", "1.2.1"])
def manager(request):
    return request.param


class TestEveryCacheManager:
    @pytest.fixture
    def release(self, manager):
        return manager[0]

    @pytest.fixture
    async def adapter(self, start, manager):
        return await start(kv_cache_config=manager[1])

    async def test_tenants_with_one_system_prompt_keep_their_salts(self, adapter):
        salts = {100: "a", 101: None, 102: "b", 103: "c"}
        with adapter.fake._changed:  # so that all are open before any is stored
            streams = [
                adapter.submit([*range(32), *[token] * 33], request={"cache_salt": salt})
                for token, salt in salts.items()
            ]
        await asyncio.gather(*map(assemble, streams))
        await adapter.until(lambda: len(stored(adapter)) == 4)
        assert salts_by_first_token(adapter) == salts

    async def test_one_prompt_is_published_once_under_each_salt(self, adapter):
        for salt in ("a", "a", None, "a", "b"):
            await adapter.tokens(range(40), request={"cache_salt": salt})
        await adapter.until(lambda: len(stored(adapter)) == 3)
        assert [event.cache_salt for event in stored(adapter)] == ["a", None, "b"]

    async def test_a_first_block_that_the_answer_fills_keeps_the_salt(self, adapter):
        await adapter.tokens(range(5), {"max_tokens": 40}, request={"cache_salt": "tenant"})
        await adapter.until(lambda: stored(adapter))
        assert [event.cache_salt for event in stored(adapter)] == ["tenant"]

    async def test_a_long_probe_is_not_published(self, adapter):
        await adapter.tokens(range(100, 170), request={"probe": True})
        await adapter.tokens(range(40))
        await adapter.until(lambda: stored(adapter))
        assert [event.token_ids[0] for event in stored(adapter)] == [0]


async def test_an_event_that_cannot_be_read_is_logged_and_stops_nothing(start, caplog):
    adapter = await start()
    block = {"block_hash": "ab12", "tokens": [{"token_id": 1}] * 32}
    adapter.fake.pools[0]._report({"type": "stored", "parent_hash": None, "blocks": [block]})
    await adapter.tokens()
    await adapter.until(lambda: stored(adapter))
    assert "'ab12' is not a 64-bit integer" in caplog.text


async def test_statistics_that_fail_for_a_while_stop_nothing(start, caplog):
    adapter = await start()
    adapter.fake.failing_calls = 3
    assert len(await adapter.tokens()) == 12
    await adapter.until(lambda: len(adapter.steps) == 12)
    assert caplog.text.count("fetch_stats_wait_async' timed out") == 1


async def test_each_step_has_its_load_if_the_release_tells_all_of_it(start, release):
    adapter = await start()
    for _ in range(2):
        await adapter.tokens(stopping={"max_tokens": 2})
    await adapter.until(lambda: len(adapter.steps) == 4)
    decode = StepLoad(decode_requests=1, decode_kv_tokens=40)
    expected = [StepLoad(1, 40, 0), decode, StepLoad(1, 8, 32), decode]
    assert adapter.client.info.reports_step_load == (release == CURRENT)
    assert [step.load for step in adapter.steps] == (expected if release == CURRENT else [None] * 4)


@pytest.mark.parametrize(
    ("flags", "statistics", "timings"),
    [
        ((), True, True),
        (("--no-publish-metrics",), False, False),
        (("--no-publish-metrics", "--fpm-trace"), True, False),
    ],
)
async def test_the_engine_measures_only_what_is_published(start, flags, statistics, timings):
    adapter = await start("aggregated", *flags)
    await adapter.tokens()
    await adapter.tokens(request={"probe": True})
    assert adapter.fake._args.enable_iter_perf_stats == statistics
    timed = [call for call in adapter.fake.calls if call["sampling_params"].return_perf_metrics]
    assert timed == (adapter.calls if timings else [])


class Unsalted:
    """A translator behind an engine whose events name no salt. Every prompt is (1, 2)."""

    def __init__(self):
        self.translator, self._hashes = EventTranslator(2), iter(range(1, 99))

    def ask(self, salt, rank=None, has_output=True):
        self.translator.expect((1, 2), salt, rank)(has_output)

    def report(self, data, rank=0):
        event = {"event_id": 0, "attention_dp_rank": rank, "data": data}
        return list(self.translator.translate([event]))

    def store(self, rank=0):
        block = {"block_hash": next(self._hashes), "tokens": [{"token_id": 1}, {"token_id": 2}]}
        (event,) = self.report({"type": "stored", "parent_hash": None, "blocks": [block]}, rank)
        return event.cache_salt


def test_a_block_stays_routable_until_it_leaves_the_host_cache_too():
    engine = Unsalted()
    engine.ask(None)
    engine.store()
    for old, new in ((0, 1), (1, 0), (0, 1)):
        level = {"type": "event_diff", "old_value": old, "new_value": new}
        assert engine.report({"type": "updated", "block_hash": 1, "cache_level": level}) == []
    assert engine.report({"type": "removed", "block_hashes": [1]}) == [BlocksRemoved((1,), 0)]


def test_a_request_on_one_rank_lends_no_salt_to_another():
    engine = Unsalted()
    for _ in range(2):
        engine.ask(None, rank=0)
    engine.ask("tenant", rank=1)
    assert (engine.store(rank=1), engine.store(rank=0)) == ("tenant", None)


def test_the_salt_of_an_evicted_prompt_is_not_used_again():
    engine = Unsalted()
    engine.ask(None)
    assert engine.store() is None
    engine.ask(None)  # it finds the block
    engine.report({"type": "removed", "block_hashes": [1]})
    engine.ask("tenant")
    assert engine.store() == "tenant"


def test_a_request_that_was_aborted_early_yields_to_one_that_was_answered():
    engine = Unsalted()
    engine.ask(None, has_output=False)
    engine.ask("tenant")
    assert engine.store() == "tenant"
