"""A block pool that says which prefixes it will evict next, so that another tier can save them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from baton.engines.builtin.core.block_hash import BlockHash
from baton.engines.builtin.core.block_pool import BlockPool

# Offering a prefix takes time for each of its blocks, so a stream must first grow by this share.
_GROWTH = 1 / 16


class WatchedPool(BlockPool):
    """It offers a prefix once, and again only after a sequence has used it."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        super().__init__(num_blocks, block_size)
        self.times_freed = [0] * num_blocks  # a full block keeps its bits until this rises
        self._parents: dict[BlockHash, BlockHash | None] = {}
        self._lengths: dict[BlockHash | None, int] = {None: 0}  # of the prefix that each ends
        # These have not been offered: cached blocks, next to be evicted first, and sequences' tips.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._tips: dict[BlockHash, int] = {}  # each with the number of its new blocks

    def take_endangered(self, lookahead: int) -> Iterator[list[BlockHash]]:
        """The cached prefixes that would lose a block if that many were allocated."""
        while self._idle and self.num_available - len(self._idle) < lookahead:
            yield self._take_prefix(self._hash_of[next(iter(self._idle))])

    def take_grown(self) -> Iterator[list[BlockHash]]:
        """The prefixes that sequences have added to, whether or not those still run."""
        for tip, count in list(self._tips.items()):
            if tip in self._tips and count >= self._lengths[tip] * _GROWTH:
                yield self._take_prefix(tip)

    def hold(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._idle.pop(block, None)
        return super().hold(blocks)

    def release(self, blocks: Sequence[int], *, leased: bool = False) -> None:
        super().release(blocks, leased=leased)
        self._idle.update((block, None) for block in reversed(blocks) if block in self._cached)

    def cache_full_blocks(
        self,
        blocks: Sequence[int],
        hashes: Sequence[BlockHash],
        token_ids: Sequence[int],
        parent: BlockHash | None,
        cache_salt: str | None,
        num_published: int | None = None,
    ) -> None:
        super().cache_full_blocks(blocks, hashes, token_ids, parent, cache_salt, num_published)
        self._parents.update(zip(hashes, (parent, *hashes), strict=False))
        self._lengths.update(zip(hashes, itertools.count(self._lengths[parent] + 1)))
        self._tips[hashes[-1]] = len(hashes) + (self._tips.pop(parent, 0) if parent else 0)

    def _take_prefix(self, last: BlockHash | None) -> list[BlockHash]:
        hashes = []
        while last is not None:
            hashes.append(last)
            self._idle.pop(self._blocks_of[last][0], None)
            self._tips.pop(last, None)
            last = self._parents[last]
        return hashes[::-1]

    def _free_block(self, block: int) -> None:
        block_hash = self._hash_of.get(block)
        super()._free_block(block)
        self.times_freed[block] += 1
        self._idle.pop(block, None)
        if block_hash is not None and block_hash not in self._blocks_of:
            del self._parents[block_hash], self._lengths[block_hash]
            self._tips.pop(block_hash, None)
