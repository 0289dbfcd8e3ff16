"""Reference counts of the KV blocks, and the prefix cache that finds blocks by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal

from baton.arithmetic import ceil_div
from baton.contract import BlocksRemoved, BlocksStored, CacheCleared, KvEvent

BlockHash = bytes
BlockState = Literal["free", "cached", "active", "leased"]


def root_hash(cache_salt: str | None) -> BlockHash:
    return hashlib.sha256((cache_salt or "").encode(errors="surrogatepass")).digest()


def hash_block(parent: BlockHash, token_ids: Sequence[int], images: bytes = b"") -> BlockHash:
    """The hash is cryptographic, so that no client can make two prompts collide."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + images).digest()


def event_hash(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[:8], signed=True)


class BlockPool:
    """A block is active while it has a reference, and otherwise leased, cached or free.

    Sequences that compute the same prefix side by side hold duplicates: blocks with one hash. Only
    the last of them to be released stays cached, so a parent is never evicted before its children.
    """

    def __init__(self, num_blocks: int, block_size: int) -> None:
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
        self._unpublished: set[BlockHash] = set()
        self._events: list[KvEvent] = []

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
        # A hash is known only if its parent is, so the new ones are a suffix.
        num_known = len(self.find_prefix(hashes))
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block in self._hash_of:
                continue
            self._hash_of[block] = block_hash
            duplicates = self._blocks_of.setdefault(block_hash, [])
            duplicates.append(block)
            if duplicates[0] in self._cached:
                del self._cached[duplicates[0]]
                self._free_block(duplicates[0])
        if num_published is not None:
            self._unpublished.update(hashes[num_published:])
            hashes, token_ids = hashes[:num_published], token_ids[: num_published * self.block_size]
        if num_known < len(hashes):
            parent = hashes[num_known - 1] if num_known else parent
            self._events.append(
                BlocksStored(
                    block_hashes=tuple(map(event_hash, hashes[num_known:])),
                    token_ids=tuple(token_ids[num_known * self.block_size :]),
                    parent_hash=None if parent is None else event_hash(parent),
                    cache_salt=cache_salt,
                )
            )

    def take_events(self) -> tuple[KvEvent, ...]:
        events, self._events = tuple(self._events), []
        return events

    def _evict(self, count: int) -> None:
        removed = []
        for _ in range(count):
            block, _ = self._cached.popitem(last=False)
            if self._hash_of[block] not in self._unpublished:
                removed.append(event_hash(self._hash_of[block]))
            self._free_block(block)
        if removed:
            self._events.append(BlocksRemoved(tuple(removed)))

    def _free_block(self, block: int) -> None:
        self._free.append(block)
        block_hash = self._hash_of.pop(block, None)
        if block_hash is None:
            return
        self._blocks_of[block_hash].remove(block)
        if not self._blocks_of[block_hash]:
            del self._blocks_of[block_hash]
            self._unpublished.discard(block_hash)
