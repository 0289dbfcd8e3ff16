"""The blocks of the host cache."""

from collections import Counter

from baton.engines.builtin.core.block_hash import BlockHash
from baton.engines.builtin.core.block_pool import BlockPool
from baton.engines.builtin.core.kv_events import KvEventLog


class HostPool(BlockPool):
    """Copies hold its blocks, where sequences hold those of the device's pool."""

    def __init__(self, num_blocks: int, block_size: int, events: KvEventLog) -> None:
        super().__init__(num_blocks, block_size, events)
        self._parents: dict[int, int] = {}
        self._num_children: Counter[int] = Counter()

    def add_child(self, block: int, block_hash: BlockHash, parent: BlockHash | None) -> bool:
        """Add a block to the prefix cache, unless its parent is not there."""
        if parent is not None:
            if parent not in self._blocks_of:
                return False
            self._parents[block] = self._blocks_of[parent][0]
            self._num_children[self._parents[block]] += 1
        self.add_to_cache([block], [block_hash])
        return True

    def evict_first(self, prefix: list[int]) -> None:
        """Put the tail of a prefix next in line, as far as no other prefix branches off it."""
        tail: list[int] = []
        for block in reversed(prefix):
            if block not in self._cached or self._num_children[block] > bool(tail):
                break
            tail.append(block)
        for block in reversed(tail):
            self._cached.move_to_end(block, last=False)

    def forget_all(self) -> int:
        """Take even held blocks out of the prefix cache. Return how many hashes it had."""
        count = len(self._blocks_of)
        self._evict(len(self._cached))
        self.events.drop(reversed(self._blocks_of))  # children first
        for table in (self._hash_of, self._blocks_of, self._parents, self._num_children):
            table.clear()
        return count

    def _free_block(self, block: int) -> None:
        super()._free_block(block)
        if block in self._parents:
            self._num_children[self._parents.pop(block)] -= 1
