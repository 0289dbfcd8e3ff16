"""Tells Dynamo's router what the engine has cached, and how full it is."""

from collections import defaultdict
from typing import TYPE_CHECKING

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher
from dynamo.runtime import Endpoint

from baton.contract import BlocksRemoved, EngineClient, KvEvent, OutputBatch

if TYPE_CHECKING:
    from dynamo._core import KvRemovedEventInput, KvStoredEventInput


def publish_kv_events(endpoint: Endpoint, client: EngineClient) -> None:
    block_size = client.info.layout.block_size
    # The local indexer lets a frontend that starts later, or again, fetch what it has missed.
    publishers = [
        KvEventPublisher(
            endpoint, kv_block_size=block_size, dp_rank=rank, enable_local_indexer=True
        )
        for rank in range(client.info.data_parallel_size)
    ]

    def publish(batch: OutputBatch) -> None:
        by_rank = defaultdict(list)
        for event in batch.kv_events:
            by_rank[event.dp_rank].append(_router_event(event, block_size))
        for rank, events in by_rank.items():
            publishers[rank].publish_batch(events)

    client.add_listener(publish)


async def publish_load(endpoint: Endpoint, client: EngineClient) -> None:
    publisher = WorkerMetricsPublisher()
    await publisher.create_endpoint(endpoint)
    published: dict[int, int] = {}

    def publish(batch: OutputBatch) -> None:
        for rank, used in enumerate(batch.load.used_blocks_by_rank if batch.load else ()):
            if published.get(rank) != used:
                published[rank] = used
                publisher.publish(dp_rank=rank, kv_used_blocks=used)

    publish(OutputBatch(load=client.load))
    client.add_listener(publish)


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
