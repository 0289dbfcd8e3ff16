"""A worker's check of its own health."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable

from dynamo.runtime import Context

from baton.concurrency import is_done_within
from baton.contract import EngineClient, LoadSnapshot
from baton.errors import BatonError
from baton.worker.serving.dynamo_request import (
    DynamoRequest,
)

Generate = Callable[[DynamoRequest, Context], AsyncIterator[object]]


class HealthCheck:
    """Replaces Dynamo's own check, which mistakes a long queue for a fault and only reports."""

    def __init__(
        self, client: EngineClient, generate: Generate, body: DynamoRequest, limit: float
    ) -> None:
        self.passed = 0
        self._client = client
        self._generate = generate
        self._body = body
        self._limit = limit or None

    async def repeat(self, seconds: float) -> None:
        """Raise at the first failure. A busy engine shows its health by its steps instead."""
        while True:
            await asyncio.sleep(seconds)
            if not any(self._client.load.requests.values()):
                await self.run()

    async def run(self) -> None:
        answering = asyncio.create_task(self._ask())
        try:
            while not await is_done_within(answering, self._limit):
                if _is_empty(self._client.load):  # otherwise it may only be queued
                    raise TimeoutError(f"no answer in {self._limit:g} s (--engine-step-seconds)")
            answering.result()
        except Exception as error:  # a handler raises Dynamo's types, which share no base
            raise BatonError(f"the health check failed: {error}") from None
        finally:
            answering.cancel()
        self.passed += 1

    async def _ask(self) -> None:
        async for _ in self._generate(self._body, Context(str(uuid.uuid4()))):
            pass


def _is_empty(load: LoadSnapshot) -> bool:
    held = load.blocks.get("active", 0) + load.blocks.get("leased", 0)
    return bool(load.blocks) and not held and not any(load.requests.values())
