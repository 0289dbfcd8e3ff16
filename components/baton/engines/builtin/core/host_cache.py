"""A second tier of the prefix cache: which blocks it keeps, and when they are copied."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple, Protocol

from baton.engines.builtin.core.block_hash import BlockHash
from baton.engines.builtin.core.host_pool import HostPool
from baton.engines.builtin.core.kv_source import LoadCallback
from baton.engines.builtin.core.sequence import Sequence
from baton.engines.builtin.core.watched_pool import WatchedPool

Direction = Literal["stored", "loaded"]

# Blocks that are stored ahead of their eviction are in both tiers, so they get only this share.
_LOOKAHEAD_SHARE = 0.25


class BlockCopy(NamedTuple):
    direction: Direction
    pool_blocks: list[int]
    host_blocks: list[int]


class Copier(Protocol):
    def start(self, copy: BlockCopy, on_done: Callable[[], None]) -> None:
        """Return at once, and call `on_done` later, on the engine's thread."""


class _StoredBlock(NamedTuple):
    parent: BlockHash | None
    pool_block: int
    times_freed: int
    host_block: int


@dataclass
class _Store:
    blocks: dict[BlockHash, _StoredBlock] = field(default_factory=dict)  # parents first
    held: list[list[int]] = field(default_factory=list)  # the host's blocks of each whole prefix


class HostCache:
    """A `KVSource` that saves prefixes shortly before the pool evicts them.

    Nothing waits for a store, and a store keeps no block from being evicted. A block that the pool
    reuses meanwhile is left out when the copy ends.
    """

    def __init__(self, pool: WatchedPool, num_blocks: int, copier: Copier) -> None:
        self.blocks = HostPool(num_blocks, pool.block_size, pool.events)
        self.copied: dict[Direction, int] = {"stored": 0, "loaded": 0}
        self._pool = pool
        self._copier = copier
        self._store: _Store | None = None

    def counts(self) -> dict[Literal["free", "cached"], int]:
        num_free = self.blocks.counts()["free"]
        return {"free": num_free, "cached": self.blocks.num_blocks - num_free}

    def num_matched_tokens(self, sequence: Sequence, start: int) -> int | None:
        size = self._pool.block_size
        end = len(self._find(sequence, (len(sequence.token_ids) - 1) // size)) * size
        return end - start if end > start else None

    def load(self, sequence: Sequence, start: int, end: int, on_done: LoadCallback) -> None:
        first, last = start // self._pool.block_size, end // self._pool.block_size
        # The copy has references of its own, since it can outlive its request.
        prefix = self.blocks.hold(self._find(sequence, last))
        targets = self._pool.hold(sequence.block_table[first:last])

        def finish() -> None:
            self.copied["loaded"] += len(targets)
            self.blocks.release(prefix)
            if sequence.status != "finished":  # the pool has them again, and for the longest time
                self.blocks.evict_first(prefix)
            self._pool.release(targets)
            on_done(True)

        self._copier.start(BlockCopy("loaded", targets, prefix[first:]), finish)

    def store_ahead(self) -> None:
        """Begin to copy what the pool may evict soon. Call it after blocks have changed hands."""
        if self._store is not None:
            return
        pool, host, store = self._pool, self.blocks, _Store()
        lookahead = max(int(host.num_blocks * _LOOKAHEAD_SHARE), host.counts()["free"], 1)
        prefixes = pool.take_endangered(lookahead)
        # In a full pool, a block is reused the moment that its sequence ends. A tier that cannot
        # hold the running sequences with room to spare would only copy them round and round.
        num_in_use = pool.num_blocks - pool.num_available
        if pool.num_available < lookahead and num_in_use <= host.num_blocks // 2:
            prefixes = chain(prefixes, pool.take_grown())
        for hashes in prefixes:
            self._add_prefix(store, hashes)
            if not host.num_available:
                break
        self._store = store
        if not store.blocks:
            self._end_store()
            return
        sources = [block.pool_block for block in store.blocks.values()]
        targets = [block.host_block for block in store.blocks.values()]
        self._copier.start(BlockCopy("stored", sources, targets), self._end_store)

    def clear(self) -> int:
        """Forget every block, those that are being copied too. Return how many there were."""
        if self._store is not None:
            self._store.blocks.clear()
        return self.blocks.forget_all()

    def _find(self, sequence: Sequence, num_blocks: int) -> list[int]:
        return self.blocks.find_prefix(sequence.block_hashes(0, num_blocks, self._pool.block_size))

    def _add_prefix(self, store: _Store, hashes: list[BlockHash]) -> None:
        """A prefix is stored from its start, so that any part that gets through is of use."""
        pool, host = self._pool, self.blocks
        held = host.find_prefix(hashes)
        held += (store.blocks[h].host_block for h in hashes[len(held) :] if h in store.blocks)
        host.hold(held)
        missing = hashes[len(held) : len(held) + host.num_available]
        parent = hashes[len(held) - 1] if held else None
        blocks = zip(missing, pool.find_prefix(missing), host.allocate(len(missing)), strict=True)
        for block_hash, source, target in blocks:
            store.blocks[block_hash] = _StoredBlock(
                parent, source, pool.times_freed[source], target
            )
            held.append(target)
            parent = block_hash
        store.held.append(held)

    def _end_store(self) -> None:
        store, self._store, host = self._store, None, self.blocks
        assert store is not None
        for block_hash, block in store.blocks.items():
            is_intact = self._pool.times_freed[block.pool_block] == block.times_freed
            if is_intact and host.add_child(block.host_block, block_hash, block.parent):
                self.copied["stored"] += 1
        for held in store.held:
            host.release(held)
