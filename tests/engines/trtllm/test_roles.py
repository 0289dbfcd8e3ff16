"""Which roles an engine's settings allow."""

from tests.support.trtllm import LEGACY

TRANSCEIVER = {"cache_transceiver_config": {"backend": "NIXL", "kv_transfer_timeout_ms": 60_000}}


async def test_two_engines_swap_roles_where_their_settings_allow_both(start):
    settings = {"enable_chunked_prefill": True, "disable_overlap_scheduler": True}
    one, other = await start("decode", **settings), await start(**settings, **TRANSCEIVER)
    whole = await one.tokens()
    for prefill, decode in ((one, other), (other, one)):
        assert set(prefill.client.info.role_refusals) == {"encode"}
        assert (await decode.finish(await prefill.ticket())).choices[0].token_ids == whole
        assert decode.outcomes == ["ok"]
        await prefill.until_idle()


async def test_a_refusal_names_the_setting(start, release):
    alone = (await start()).client.info.role_refusals
    assert "aggregated" not in alone
    assert all("cache_transceiver_config" in alone[role] for role in ("prefill", "decode"))
    small = (await start("decode", max_num_tokens=64)).client.info.role_refusals
    assert all("enable_chunked_prefill" in small[role] for role in ("prefill", "aggregated"))
    overlapping = (await start("decode", enable_chunked_prefill=True)).client.info.role_refusals
    assert ("disable_overlap_scheduler" in overlapping.get("prefill", "")) == (release == LEGACY)
