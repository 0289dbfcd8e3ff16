"""A prefill worker that fails to step aside for a change of role, or to come back."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from baton.contract.background import Tasks
from baton.errors import BatonError
from baton.runtime.listing import Listing
from baton.worker.roles.coordinator import Peers
from baton.worker.roles.manager import Roles


@dataclass
class Post:
    role: str
    endpoint: str


def worker(role):
    """Its `posts` stand for discovery, so that a test can make one step fail."""
    it = SimpleNamespace(posts=AsyncMock(), roles_shown=[], listed=[], fatal=[])
    tasks = Tasks(it.fatal.append)

    def profile_of(post):
        return SimpleNamespace(**vars(post), state="ready", answers=True)

    post, listing = Post(role, f"space.{role}.generate"), Listing(None, it.listed.append)
    it.peers = Peers(Mock(), profile_of(post), Mock(), tasks)
    it.roles = Roles(
        post, Mock(), it.posts, it.peers, profile_of, it.roles_shown.append, listing, tasks
    )
    return it


async def leave_decode(decode, prefill):
    async def direct(body, _peer, _annotated, context):
        return prefill.peers._answer(body, context)

    decode.peers._client = SimpleNamespace(direct=direct)
    decode.peers._ask_all = AsyncMock(return_value={1: prefill.peers.own})
    await decode.roles._move(Post("aggregated", "space.aggregated.generate"), [prefill.peers.own])


async def test_a_failure_to_step_aside_undoes_the_change_and_ends_nobody():
    decode, prefill = worker("decode"), worker("prefill")
    prefill.posts.leave.side_effect = Exception("discovery is down")
    with pytest.raises(BatonError, match=r"cannot step aside.*discovery is down"):
        await leave_decode(decode, prefill)
    assert decode.roles_shown == ["aggregated", "decode"]
    decode.posts.leave.assert_awaited_once_with("space.aggregated.generate")
    assert prefill.fatal == []


async def test_a_worker_that_cannot_come_back_is_unlisted_until_it_can():
    decode, prefill = worker("decode"), worker("prefill")
    prefill.posts.take.side_effect = [BatonError("the disk is full")] * 2 + [None]
    await leave_decode(decode, prefill)
    async with asyncio.timeout(20):
        while len(prefill.listed) < 2 and not prefill.fatal:
            await asyncio.sleep(0.01)
    assert (prefill.listed, prefill.fatal) == ([False, True], [])
    assert prefill.posts.take.await_count == 3
