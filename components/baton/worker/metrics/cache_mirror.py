"""A copy of the engine's cache index, kept to replay it to the router of a new role."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from baton.contract import BlocksRemoved, BlocksStored, KvEvent


class _Block(NamedTuple):
    parent_hash: int | None
    token_ids: "array[int]"  # a tenth of the size of a tuple
    cache_salt: str | None


class CacheMirror:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._ranks: defaultdict[int, dict[int, _Block]] = defaultdict(dict)

    def apply(self, events: Iterable[KvEvent]) -> None:
        for event in events:
            blocks = self._ranks[event.dp_rank]
            if isinstance(event, BlocksRemoved):
                for block_hash in event.block_hashes:
                    blocks.pop(block_hash, None)
                continue
            parent, size = event.parent_hash, self._block_size
            for index, block_hash in enumerate(event.block_hashes):
                token_ids = array("I", event.token_ids[index * size : (index + 1) * size])
                blocks[block_hash] = _Block(parent, token_ids, event.cache_salt)
                parent = block_hash

    def replay(self) -> Iterator[BlocksStored]:
        """One event for each run of blocks, parents first. Evicted parents' blocks are omitted."""
        for rank, blocks in self._ranks.items():
            children = defaultdict(list)
            for block_hash, block in blocks.items():
                children[block.parent_hash].append(block_hash)
            starts = children.pop(None, [])
            while starts:
                run = [starts.pop()]
                while len(children[run[-1]]) == 1:
                    run += children.pop(run[-1])
                starts += children.pop(run[-1])
                token_ids = array("I", b"".join(blocks[block_hash].token_ids for block_hash in run))
                parent, _, salt = blocks[run[0]]
                yield BlocksStored(tuple(run), tuple(token_ids), parent, salt, rank)
