import asyncio
import itertools
import json

import pytest

from baton.contract import InProcessClient, Request, Sampling, Stopping, assemble
from baton.engines.trtllm.cache_salts import PROBE_SALT
from tests.support.trtllm import RELEASES, worker_spec

_ids = itertools.count()


class Adapter:
    """A running adapter, all that it has reported, and the fake engine behind it."""

    def __init__(self, client):
        self.client = client
        self.fake = client._engine._llm._executor
        self.batches = []
        client.add_listener(self.batches.append)

    def submit(self, prompt=tuple(range(10, 50)), stopping=None, request=None, **sampling):
        """Greedy and 12 tokens long, unless told otherwise."""
        sampling = Sampling(**{"temperature": 0} | sampling)
        stopping = Stopping(**{"max_tokens": 12} | (stopping or {}))
        return self.client.submit(
            Request(f"r{next(_ids)}", tuple(prompt), sampling, stopping, **request or {})
        )

    async def answer(self, *args, **keywords):
        return await asyncio.wait_for(assemble(self.submit(*args, **keywords)), 30)

    async def tokens(self, *args, **keywords):
        response = await self.answer(*args, **keywords)
        assert response.failure is None
        return response.choices[0].token_ids

    async def ticket(self, *args, **keywords):
        response = await self.answer(*args, request={"phase": "prefill"}, **keywords)
        assert response.ticket is not None, response
        return response.ticket

    def resume(self, ticket, *args, **keywords):
        return self.submit(*args, request={"phase": "decode", "ticket": ticket}, **keywords)

    async def finish(self, ticket, *args, **keywords):
        return await asyncio.wait_for(assemble(self.resume(ticket, *args, **keywords)), 30)

    @property
    def calls(self):
        """What the engine was asked, apart from the adapter's own probes."""
        return [call for call in self.fake.calls if call["cache_salt"] != PROBE_SALT]

    @property
    def steps(self):
        return [step for batch in self.batches for step in batch.steps]

    @property
    def outcomes(self):
        return [report.outcome for batch in self.batches for report in batch.transfers]

    @property
    def events(self):
        return [event for batch in self.batches for event in batch.kv_events]

    @staticmethod
    async def until(condition):
        async with asyncio.timeout(5):
            while not condition():
                await asyncio.sleep(0.005)

    async def until_idle(self):
        """Well within the transfer timeout, so blocks that only expiry frees fail the test."""
        await self.until(
            lambda: not self.fake.sequences and not any(p.used for p in self.fake.pools)
        )


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
async def start(release, tiny_model):
    """`await start(role, *worker flags, **engine arguments)`. A violation fails the test."""
    adapters = []

    async def start(role="aggregated", *flags, model=tiny_model, **engine_args):
        overrides = ("--override-engine-args", json.dumps(engine_args))
        spec = worker_spec(release, model, role, *flags, *overrides)
        adapters.append(Adapter(await InProcessClient.start(spec)))
        return adapters[-1]

    yield start
    for adapter in adapters:
        await adapter.client.close()
        assert adapter.fake.stopped
    assert [violation for adapter in adapters for violation in adapter.fake.violations] == []
