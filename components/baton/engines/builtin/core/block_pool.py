"""Reference counts of the KV blocks, and the prefix cache that finds blocks by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal

from baton.arithmetic import ceil_div
from baton.contract import CacheCleared, KvEvent
from baton.engines.builtin.core.block_hash import BlockHash
from baton.engines.builtin.core.kv_events import KvEventLog

BlockState = Literal["free", "cached", "active", "leased"]


class BlockPool:
    """A block is active while it has a reference, and otherwise leased, cached or free.

    Sequences that compute the same prefix side by side hold duplicates: blocks with one hash. Only
    the last of them to be released stays cached, so a parent is never evicted before its children.
    """

    def __init__(self, num_blocks: int, block_size: int, events: KvEventLog | None = None) -> None:
        """The tiers of one worker share their `events`."""
        self.events = events or KvEventLog()
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.evictions = 0  # those that made room; clearing the cache does not count
        self._ref_counts = [0] * num_blocks
        self._lease_counts = [0] * num_blocks
        self._num_active = 0
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._hash_of: dict[int, BlockHash] = {}
        self._blocks_of: dict[BlockHash, list[int]] = {}

    @property
    def num_available(self) -> int:
        """How many blocks can be allocated, if need be by evicting cached ones."""
        return len(self._free) + len(self._cached)

    def counts(self) -> dict[BlockState, int]:
        return {
            "free": len(self._free),
            "cached": len(self._cached),
            "active": self._num_active,
            "leased": self.num_blocks - self.num_available - self._num_active,
        }

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def find_prefix(self, hashes: Iterable[BlockHash]) -> list[int]:
        prefix = []
        for block_hash in hashes:
            if block_hash not in self._blocks_of:
                break
            prefix.append(self._blocks_of[block_hash][0])
        return prefix

    def num_available_after_holding(self, prefix: Iterable[int]) -> int:
        """How many blocks could still be allocated once `prefix` is held."""
        return self.num_available - sum(block in self._cached for block in prefix)

    def is_writable(self, block: int) -> bool:
        """Whether its one holder may add tokens without changing what anybody else sees."""
        is_shared = self._ref_counts[block] + self._lease_counts[block] > 1
        return not is_shared and block not in self._hash_of

    def allocate(self, count: int) -> list[int]:
        missing = count - len(self._free)
        if missing > 0:
            self.evictions += missing
            self._evict(missing)
        # They are sorted because NIXL moves neighbouring blocks as one descriptor.
        return self.hold(sorted(self._free.pop() for _ in range(count)))

    def clear(self) -> CacheCleared:
        """Evict every cached block. Active ones keep their hashes, for their children."""
        count = len(self._cached)
        self._evict(count)
        return CacheCleared(count, self.num_blocks - self.num_available)

    def hold(self, blocks: list[int]) -> list[int]:
        """Add a reference to each block."""
        for block in blocks:
            self._cached.pop(block, None)
            if self._ref_counts[block] == 0:
                self._num_active += 1
            self._ref_counts[block] += 1
        return blocks

    def lease(self, blocks: Sequence[int]) -> None:
        """Keep held blocks as they are until `release(blocks, leased=True)`."""
        for block in blocks:
            self._lease_counts[block] += 1

    def release(self, blocks: Sequence[int], *, leased: bool = False) -> None:
        counts = self._lease_counts if leased else self._ref_counts
        for block in reversed(blocks):  # so that the tail of a sequence is evicted first
            if counts[block] == 0:
                raise AssertionError(f"block {block} was released twice")
            counts[block] -= 1
            if not leased and counts[block] == 0:
                self._num_active -= 1
            if self._ref_counts[block] or self._lease_counts[block]:
                continue
            if block in self._hash_of and len(self._blocks_of[self._hash_of[block]]) == 1:
                self._cached[block] = None
            else:
                self._free_block(block)

    def cache_full_blocks(
        self,
        blocks: Sequence[int],
        hashes: Sequence[BlockHash],
        token_ids: Sequence[int],
        parent: BlockHash | None,
        cache_salt: str | None,
        num_published: int | None = None,
    ) -> None:
        """Add consecutive blocks to the prefix cache. `parent` is the hash of the one before them.

        With `num_published`, only that many of them, from the first, appear in KV events.
        """
        self.events.announce(hashes[:num_published], token_ids, self.block_size, parent, cache_salt)
        self.add_to_cache(blocks, hashes)

    def add_to_cache(self, blocks: Sequence[int], hashes: Sequence[BlockHash]) -> None:
        """As `cache_full_blocks`, for blocks that need no announcement."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block in self._hash_of:
                continue
            self._hash_of[block] = block_hash
            duplicates = self._blocks_of.setdefault(block_hash, [])
            duplicates.append(block)
            if len(duplicates) == 1:
                self.events.retain(block_hash)
            elif duplicates[0] in self._cached:
                del self._cached[duplicates[0]]
                self._free_block(duplicates[0])

    def take_events(self) -> tuple[KvEvent, ...]:
        return self.events.take()

    def _evict(self, count: int) -> None:
        blocks = [self._cached.popitem(last=False)[0] for _ in range(count)]
        self.events.drop(self._hash_of[block] for block in blocks)
        for block in blocks:
            self._free_block(block)

    def _free_block(self, block: int) -> None:
        self._free.append(block)
        block_hash = self._hash_of.pop(block, None)
        if block_hash is None:
            return
        self._blocks_of[block_hash].remove(block)
        if not self._blocks_of[block_hash]:
            del self._blocks_of[block_hash]
