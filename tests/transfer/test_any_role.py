"""One engine takes requests of every role at any time, which is all that a role change needs."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from baton.contract import InProcessClient, StartError
from baton.engines.builtin import start
from baton.transfer.nixl_agent import NixlError
from tests.support.engines import (
    BuiltinKit,
    answer,
    outcome,
    request,
    running,
    split_answer,
    ticket_for,
    transfer_outcomes,
    until_idle,
    watch_batches,
)


async def test_an_engine_pulls_from_itself(tiny_model):
    async with running(BuiltinKit(tiny_model).spec(handoff="if-possible")) as engine:
        assert set(engine.info.role_refusals) == {"encode"}
        asked, batches = request(range(5, 105)), watch_batches(engine)
        split = await split_answer(engine, engine, asked)
        assert outcome(split) == outcome(await answer(engine, asked))
        assert transfer_outcomes(batches) == ["ok"]
        await until_idle(engine)


@pytest.mark.parametrize("count", [1, 2])
async def test_pools_full_of_leases_for_each_other_do_not_deadlock(tiny_model, count):
    spec = BuiltinKit(tiny_model).spec("prefill", num_blocks=4)
    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(running(spec)) for _ in range(count)]
        asked = [request(range(5 + index, 105)) for index in range(count)]
        whole = [outcome(await answer(engines[0], each)) for each in asked]
        tickets = await asyncio.gather(*map(ticket_for, engines, asked))
        assert [each.load.blocks["leased"] for each in engines] == [4] * count
        rest = [replace(a, phase="decode", ticket=t) for a, t in zip(asked, tickets, strict=True)]
        async with asyncio.timeout(10):
            responses = await asyncio.gather(*map(answer, engines[::-1], rest))
        assert list(map(outcome, responses)) == whole
        await until_idle(*engines)


async def test_only_an_engine_that_need_not_split_starts_without_nixl(tiny_model, monkeypatch):
    def broken(*_):
        raise NixlError("no such device")

    monkeypatch.setattr(start, "TransferAgent", broken)
    kit = BuiltinKit(tiny_model)
    async with running(kit.spec(handoff="if-possible")) as engine:
        assert (await answer(engine, request([5]))).reason == "length"
        assert all("no such device" in engine.info.role_refusals[r] for r in ("prefill", "decode"))
    with pytest.raises(StartError, match="NIXL cannot start"):
        await InProcessClient.start(kit.spec("decode"))
