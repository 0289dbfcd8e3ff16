"""Which bytes of a block a rank pulls from which rank, when the two sides have other sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

from baton.contract import Lease, RankPool
from baton.transfer.events import BlockPart, Pull


def held_heads(num_heads: int, rank: int, size: int) -> range:
    """With more ranks than heads, neighbouring ranks hold the same one."""
    first = rank * num_heads // size
    return range(first, first + max(num_heads // size, 1))


@dataclass(frozen=True)
class HeadLayout:
    """A rank's block holds its KV heads one after the other."""

    num_heads: int  # of the whole model
    head_bytes: int

    def parts(self, pull: Pull, rank: int, size: int) -> Iterator[Pull]:
        """That rank's share of a pull: one for each of the peer's ranks that it reads from."""
        lease, own = pull.lease, held_heads(self.num_heads, rank, size)
        pools = (RankPool(lease.peer, lease.word_address), *lease.other_ranks)
        # Where several ranks hold a head, the readers spread over them.
        repeats = max(len(pools) // self.num_heads, 1)
        for source in range(rank % repeats, len(pools), repeats):
            theirs = held_heads(self.num_heads, source, len(pools))
            if shared := range(max(own.start, theirs.start), min(own.stop, theirs.stop)):
                heads = (len(theirs), shared[0] - theirs[0], shared[0] - own[0], len(shared))
                pool = pools[source]
                yield Pull(
                    Lease(pool.peer, lease.word, pool.word_address, lease.seconds, ()),
                    pull.remote_blocks,
                    pull.local_blocks,
                    part=BlockPart(*(count * self.head_bytes for count in heads)),
                )
