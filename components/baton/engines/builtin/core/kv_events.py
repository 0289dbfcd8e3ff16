"""What the router is told of a worker's blocks. It knows no tiers, so it hears of their union."""

from collections.abc import Iterable, Sequence

from baton.contract import BlocksRemoved, BlocksStored, KvEvent
from baton.engines.builtin.core.block_hash import BlockHash, event_hash


class KvEventLog:
    """A tier keeps a block only with its parent, so no announced block lacks its parent."""

    def __init__(self) -> None:
        self._num_tiers: dict[BlockHash, int] = {}  # that have each announced block
        self._events: list[KvEvent] = []

    def announce(
        self,
        hashes: Sequence[BlockHash],
        token_ids: Sequence[int],
        block_size: int,
        parent: BlockHash | None,
        cache_salt: str | None,
    ) -> None:
        """Tell of those consecutive blocks that are new. A tier must `retain` them next."""
        num_known = sum(block_hash in self._num_tiers for block_hash in hashes)
        if num_known == len(hashes):
            return
        self._num_tiers |= dict.fromkeys(hashes[num_known:], 0)
        parent = hashes[num_known - 1] if num_known else parent
        self._events.append(
            BlocksStored(
                block_hashes=tuple(map(event_hash, hashes[num_known:])),
                token_ids=tuple(token_ids[num_known * block_size : len(hashes) * block_size]),
                parent_hash=None if parent is None else event_hash(parent),
                cache_salt=cache_salt,
            )
        )

    def retain(self, block_hash: BlockHash) -> None:
        """One more tier has the block."""
        if block_hash in self._num_tiers:
            self._num_tiers[block_hash] += 1

    def drop(self, hashes: Iterable[BlockHash]) -> None:
        """One tier has lost these blocks."""
        removed = []
        for block_hash in hashes:
            if block_hash in self._num_tiers:
                self._num_tiers[block_hash] -= 1
                if not self._num_tiers[block_hash]:
                    del self._num_tiers[block_hash]
                    removed.append(event_hash(block_hash))
        if removed:
            self._events.append(BlocksRemoved(tuple(removed)))

    def take(self) -> tuple[KvEvent, ...]:
        events, self._events = tuple(self._events), []
        return events
