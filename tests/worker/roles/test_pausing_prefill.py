"""A prefill worker that fails to step aside for a change of role, or to come back."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.listing import Listing
from baton.worker.roles.coordinator import RoleCoordinator
from baton.worker.roles.manager import RoleManager


@dataclass
class Worker:
    role: str
    endpoint: str


def worker(role):
    """Its `endpoints` stand for discovery, so that a test can make one step fail."""
    it = SimpleNamespace(endpoints=AsyncMock(), roles_shown=[], listed=[], fatal=[])
    tasks = Tasks(it.fatal.append)

    def profile_of(resolved):
        return SimpleNamespace(**vars(resolved), state="ready", answers=True)

    resolved, listing = Worker(role, f"space.{role}.generate"), Listing(None, it.listed.append)
    it.coordinator = RoleCoordinator(Mock(), profile_of(resolved), Mock(), tasks)
    it.roles = RoleManager(
        resolved,
        Mock(),
        it.endpoints,
        it.coordinator,
        profile_of,
        it.roles_shown.append,
        listing,
        tasks,
    )
    return it


async def leave_decode(decode, prefill):
    async def direct(body, _peer, _annotated, context):
        return prefill.coordinator._answer(body, context)

    decode.coordinator._client = SimpleNamespace(direct=direct)
    decode.coordinator._ask_all = AsyncMock(return_value={1: prefill.coordinator.own})
    await decode.roles._switch(
        Worker("aggregated", "space.aggregated.generate"), [prefill.coordinator.own]
    )


async def test_a_failure_to_step_aside_undoes_the_change_and_ends_nobody():
    decode, prefill = worker("decode"), worker("prefill")
    prefill.endpoints.deregister.side_effect = Exception("discovery is down")
    with pytest.raises(BatonError, match=r"cannot step aside.*discovery is down"):
        await leave_decode(decode, prefill)
    assert decode.roles_shown == ["aggregated", "decode"]
    decode.endpoints.deregister.assert_awaited_once_with("space.aggregated.generate")
    assert prefill.fatal == []


async def test_a_worker_that_cannot_come_back_is_unlisted_until_it_can():
    decode, prefill = worker("decode"), worker("prefill")
    prefill.endpoints.register.side_effect = [BatonError("the disk is full")] * 2 + [None]
    await leave_decode(decode, prefill)
    async with asyncio.timeout(20):
        while len(prefill.listed) < 2 and not prefill.fatal:
            await asyncio.sleep(0.01)
    assert (prefill.listed, prefill.fatal) == ([False, True], [])
    assert prefill.endpoints.register.await_count == 3
