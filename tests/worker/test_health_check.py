import asyncio

import pytest

from baton.contract import LoadSnapshot
from baton.errors import BatonError
from baton.worker.health_check import HealthCheck
from tests.support.scripted_client import ScriptedClient


async def never_answers(body, context):
    yield await asyncio.Future()


async def test_a_failed_request_fails_the_check():
    async def fails(body, context):
        yield {}
        raise RuntimeError("no logits")

    with pytest.raises(BatonError, match="health check failed: no logits"):
        await asyncio.wait_for(HealthCheck(ScriptedClient(), fails, {}, 1).repeat(0), 10)


async def test_silence_fails_the_check_only_once_the_engine_has_room():
    client = ScriptedClient()
    client.emit(load=LoadSnapshot({"leased": 20}))
    checking = asyncio.create_task(HealthCheck(client, never_answers, {}, 0.01).run())
    assert not (await asyncio.wait([checking], timeout=0.1))[0]
    client.emit(load=LoadSnapshot({"free": 20}))
    with pytest.raises(BatonError, match="no answer"):
        await asyncio.wait_for(checking, 10)
