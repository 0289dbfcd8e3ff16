"""A role's handler in front of an engine that the test plays."""

import asyncio
import os
from pathlib import Path

from dynamo.runtime import Context

from baton.contract import FirstToken, Sampling, Ticket
from baton.worker.metrics.prometheus import WorkerMetrics
from baton.worker.serving.handlers import HANDLERS
from baton.worker.serving.migration_table import MigrationTable
from baton.worker.serving.prompt_describer import PromptDescriber
from baton.worker.serving.request_manager import RequestManager
from tests.support.media import RULES
from tests.support.scripted_client import INFO, LAYOUT, ScriptedClient

BODY = {"token_ids": [5, 6, 7], "stop_conditions": {"max_tokens": 1}}
TICKET = Ticket(LAYOUT, prompt_tokens=3, cached_tokens=0, first_tokens=(FirstToken(9),))


class Bench:
    def __init__(self, role, migrations=None, max_queued=9, info=INFO, media=None, encoders=None):
        self.client = ScriptedClient(info)
        self.metrics = WorkerMetrics(self.client, "m")
        migrations = migrations or MigrationTable(Path(os.devnull))
        requests = RequestManager(
            self.client, Sampling(), migrations, max_queued, media or RULES, encoders
        )
        self.handler = HANDLERS[role](requests, self.metrics, PromptDescriber(Path(os.devnull)))

    async def chunks(self, body, context=None):
        async with asyncio.timeout(10):
            return [chunk async for chunk in self.handler.generate(body, context or Context())]

    async def begin(self, body=BODY, context=None):
        """The request that the engine got, and the task that gathers its chunks."""
        chunks = asyncio.create_task(self.chunks(body, context))
        return await self.client.next_command(), chunks


def after_prefill(params, **more):
    return BODY | {"prefill_result": {"disaggregated_params": params}} | more
