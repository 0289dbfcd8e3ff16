"""Tells Dynamo what the engine has cached, how full it is, and what each of its steps does."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dynamo.llm import FpmDirectPublisher, KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from baton.contract import BlocksRemoved, EngineClient, KvEvent, OutputBatch
from baton.worker.metrics.cache_mirror import CacheMirror

if TYPE_CHECKING:
    from dynamo._core import KvRemovedEventInput, KvStoredEventInput


class CachePublisher:
    """Each role has a router of its own, which gets only the events of that role's endpoint."""

    def __init__(self, client: EngineClient) -> None:
        self._block_size = client.info.layout.block_size
        self._ranks = client.info.data_parallel_size
        self._mirror = CacheMirror(self._block_size)
        self._publishers: dict[Endpoint, list[KvEventPublisher]] = {}
        client.add_listener(self._observe)

    def start(self, endpoint: Endpoint) -> None:
        # The local indexer lets a frontend that starts later, or again, fetch what it has missed.
        self._publishers[endpoint] = [
            KvEventPublisher(
                endpoint, kv_block_size=self._block_size, dp_rank=rank, enable_local_indexer=True
            )
            for rank in range(self._ranks)
        ]
        self._publish(self._mirror.replay(), [self._publishers[endpoint]])

    def stop(self, endpoint: Endpoint) -> None:
        for publisher in self._publishers.pop(endpoint, ()):
            publisher.shutdown()

    def _observe(self, batch: OutputBatch) -> None:
        if batch.kv_events:
            self._mirror.apply(batch.kv_events)
            self._publish(batch.kv_events, self._publishers.values())

    def _publish(self, events: Iterable[KvEvent], to: Iterable[list[KvEventPublisher]]) -> None:
        by_rank = defaultdict(list)
        for event in events:
            by_rank[event.dp_rank].append(_router_event(event, self._block_size))
        for publishers in to:
            for rank, batch in by_rank.items():
                publishers[rank].publish_batch(batch)


class LoadPublisher:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._publishers: dict[Endpoint, WorkerMetricsPublisher] = {}
        self._listening: set[Endpoint] = set()
        self._published: dict[int, int] = {}
        client.add_listener(self._observe)

    async def start(self, endpoint: Endpoint) -> None:
        if endpoint not in self._publishers:
            self._publishers[endpoint] = WorkerMetricsPublisher()
            await self._publishers[endpoint].create_endpoint(endpoint)
        self._listening.add(endpoint)
        self._published.clear()
        self._observe(OutputBatch(load=self._client.load))

    def stop(self, endpoint: Endpoint) -> None:
        self._listening.discard(endpoint)

    def _observe(self, batch: OutputBatch) -> None:
        if batch.load is None:
            return
        for rank, used in enumerate(batch.load.used_blocks_by_rank):
            if self._published.get(rank) != used:
                self._published[rank] = used
                for endpoint in self._listening:
                    self._publishers[endpoint].publish(dp_rank=rank, kv_used_blocks=used)


class ForwardPassPublisher:
    """Dynamo's planner reads these at each role's endpoint. Dynamo reports an idle rank itself."""

    def __init__(self, client: EngineClient) -> None:
        self._ranks = client.info.data_parallel_size
        self._publishers: dict[Endpoint, FpmDirectPublisher] = {}
        client.add_listener(self._observe)

    def start(self, endpoint: Endpoint) -> None:
        worker_id = str(endpoint.connection_id())
        self._publishers[endpoint] = FpmDirectPublisher(endpoint, worker_id, self._ranks)

    def stop(self, endpoint: Endpoint) -> None:
        if (publisher := self._publishers.pop(endpoint, None)) is not None:
            publisher.shutdown()

    def _observe(self, batch: OutputBatch) -> None:
        for step in batch.steps:
            if (load := step.load) is None:
                continue
            for publisher in self._publishers.values():
                publisher.publish(
                    dp_rank=step.dp_rank,
                    scheduled_num_prefill_requests=load.prefill_requests,
                    scheduled_sum_prefill_tokens=load.prefill_tokens,
                    scheduled_sum_prefill_kv_tokens=load.prefill_kv_tokens,
                    scheduled_num_decode_requests=load.decode_requests,
                    scheduled_sum_decode_kv_tokens=load.decode_kv_tokens,
                    queued_num_prefill_requests=load.queued_prefill_requests,
                    queued_sum_prefill_tokens=load.queued_prefill_tokens,
                    queued_num_decode_requests=load.queued_decode_requests,
                    queued_sum_decode_kv_tokens=load.queued_decode_kv_tokens,
                    wall_time_secs=step.seconds,
                )


def _router_event(event: KvEvent, block_size: int) -> "KvStoredEventInput | KvRemovedEventInput":
    if isinstance(event, BlocksRemoved):
        return {"type": "removed", "block_hashes": list(event.block_hashes)}
    return {
        "type": "stored",
        "token_ids": list(event.token_ids),
        "num_block_tokens": [block_size] * len(event.block_hashes),
        "block_hashes": list(event.block_hashes),
        "parent_hash": event.parent_hash,
        "cache_salt": event.cache_salt,
    }
