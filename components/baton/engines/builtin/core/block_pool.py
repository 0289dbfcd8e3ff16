"""Who holds which KV block, and which blocks can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal

from baton.contract import BlocksRemoved, BlocksStored, CacheCleared, KvEvent

BlockHash = bytes


def root_hash(cache_salt: str | None) -> BlockHash:
    return hashlib.sha256((cache_salt or "").encode(errors="surrogatepass")).digest()


def hash_block(parent: BlockHash, token_ids: Sequence[int], images: bytes = b"") -> BlockHash:
    """Cryptographic, so that no client can build a prompt that collides with another's."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + images).digest()


def event_hash(digest: BlockHash) -> int:
    return int.from_bytes(digest[:8], signed=True)


class BlockPool:
    """A block is active, else leased, else cached (idle but reusable), else free.

    Sequences that computed the same prefix side by side hold twins: blocks with one digest. Only
    the last twin to be released stays cached, so a parent is never evicted before its children.
    """

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.evictions = 0  # to make room; clearing does not count
        self._holders = [0] * num_blocks
        self._leases = [0] * num_blocks
        self._active = 0
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._digest_of: dict[int, BlockHash] = {}
        self._blocks_of: dict[BlockHash, list[int]] = {}
        self._unannounced: set[BlockHash] = set()
        self._events: list[KvEvent] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> dict[Literal["free", "cached", "active", "leased"], int]:
        return {
            "free": len(self._free),
            "cached": len(self._cached),
            "active": self._active,
            "leased": self.num_blocks - self.available - self._active,
        }

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find_prefix(self, digests: Iterable[BlockHash]) -> list[int]:
        prefix = []
        for digest in digests:
            if digest not in self._blocks_of:
                break
            prefix.append(self._blocks_of[digest][0])
        return prefix

    def available_beside(self, prefix: Iterable[int]) -> int:
        """How many blocks could still be allocated once `prefix` is held."""
        return self.available - sum(block in self._cached for block in prefix)

    def is_writable(self, block: int) -> bool:
        """Whether its one holder may add tokens without changing what anybody else sees."""
        return self._holders[block] + self._leases[block] == 1 and block not in self._digest_of

    def allocate(self, count: int) -> list[int]:
        if (missing := count - len(self._free)) > 0:
            self.evictions += missing
            self._evict(missing)
        # Neighbours in order move as one descriptor.
        return self.hold(sorted(self._free.pop() for _ in range(count)))

    def clear(self) -> CacheCleared:
        """Evict every cached block. Those in use stay findable, as their children are to come."""
        if count := len(self._cached):
            self._evict(count)
        return CacheCleared(count, self.num_blocks - self.available)

    def hold(self, blocks: list[int]) -> list[int]:
        """Add a holder to each block."""
        for block in blocks:
            self._cached.pop(block, None)
            self._active += self._holders[block] == 0
            self._holders[block] += 1
        return blocks

    def lease(self, blocks: Iterable[int]) -> None:
        """Keep held blocks as they are until `release(blocks, leased=True)`."""
        for block in blocks:
            self._leases[block] += 1

    def release(self, blocks: Sequence[int], *, leased: bool = False) -> None:
        counts = self._leases if leased else self._holders
        for block in reversed(blocks):  # so that the tail of a sequence is evicted first
            if counts[block] == 0:
                raise AssertionError(f"block {block} was released twice")
            counts[block] -= 1
            self._active -= not leased and counts[block] == 0
            if self._holders[block] or self._leases[block]:
                continue
            if block in self._digest_of and len(self._blocks_of[self._digest_of[block]]) == 1:
                self._cached[block] = None
            else:
                self._discard(block)

    def store(
        self,
        blocks: Sequence[int],
        digests: Sequence[BlockHash],
        token_ids: Sequence[int],
        parent: BlockHash | None,
        cache_salt: str | None,
        announce: int | None = None,
    ) -> None:
        """Make consecutive full blocks findable. `parent` is the digest of the one before them.

        With `announce`, only that many of them, from the first, appear in events.
        """
        # A digest is known only if its parent is, so the new ones are a suffix.
        known = len(self.find_prefix(digests))
        for block, digest in zip(blocks, digests, strict=True):
            if block in self._digest_of:
                continue
            self._digest_of[block] = digest
            twins = self._blocks_of.setdefault(digest, [])
            twins.append(block)
            if twins[0] in self._cached:
                del self._cached[twins[0]]
                self._discard(twins[0])
        if announce is not None:
            self._unannounced.update(digests[announce:])
            digests, token_ids = digests[:announce], token_ids[: announce * self.block_size]
        if known < len(digests):
            parent = digests[known - 1] if known else parent
            self._events.append(
                BlocksStored(
                    block_hashes=tuple(map(event_hash, digests[known:])),
                    token_ids=tuple(token_ids[known * self.block_size :]),
                    parent_hash=None if parent is None else event_hash(parent),
                    cache_salt=cache_salt,
                )
            )

    def take_events(self) -> tuple[KvEvent, ...]:
        events, self._events = tuple(self._events), []
        return events

    def _evict(self, count: int) -> None:
        blocks = [self._cached.popitem(last=False)[0] for _ in range(count)]
        digests = (self._digest_of[each] for each in blocks)
        if hashes := tuple(event_hash(each) for each in digests if each not in self._unannounced):
            self._events.append(BlocksRemoved(hashes))
        for block in blocks:
            self._discard(block)

    def _discard(self, block: int) -> None:
        if block in self._digest_of:
            self._forget(block)
        self._free.append(block)

    def _forget(self, block: int) -> None:
        digest = self._digest_of.pop(block)
        self._blocks_of[digest].remove(block)
        if not self._blocks_of[digest]:
            del self._blocks_of[digest]
            self._unannounced.discard(digest)
