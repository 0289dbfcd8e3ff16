"""How a pull is divided among ranks, and how its parts become one result again."""

import itertools

import pytest

from baton.contract import Lease, Peer, RankPool
from baton.transfer.block_parts import HeadLayout, held_heads
from baton.transfer.events import Pull, PullEnded, PullSettled
from baton.transfer.joint_pulls import JointPulls


def pull_from(size, number=0):
    first, *others = (RankPool(Peer(str(rank), b"", "DRAM", 0, 0), rank) for rank in range(size))
    return Pull(Lease(first.peer, 7, 0, 30, (3,), tuple(others)), (3,), (5,), number=number)


@pytest.mark.parametrize(("heads", "sizes"), [(8, (1, 2, 4, 8, 16)), (6, (1, 2, 3, 6, 12))])
def test_a_rank_reads_each_of_its_heads_once_from_a_rank_that_holds_it(heads, sizes):
    def block_of(rank, size):
        return [head for head in held_heads(heads, rank, size) for _ in range(10)]

    for source_size, size in itertools.product(sizes, sizes):
        for rank in range(size):
            block = [None] * len(block_of(rank, size))
            for pull in HeadLayout(heads, 10).parts(pull_from(source_size), rank, size):
                source, part = int(pull.lease.peer.name), pull.part
                theirs = block_of(source, source_size)
                target = slice(part.local_offset, part.local_offset + part.num_bytes)
                assert set(block[target]) == {None} and len(theirs) == part.remote_block_bytes
                block[target] = theirs[part.remote_offset :][: part.num_bytes]
                assert pull.lease.word_address == source and (size != source_size or source == rank)
            assert block == block_of(rank, size)


def test_a_failed_part_fails_the_whole_whose_blocks_wait_for_the_last_read():
    events, whole = [], pull_from(2)
    pulls = JointPulls(events.append)
    good, late = (pull_from(1, number) for number in pulls.open(whole, 2))
    pulls.handle(PullEnded(late, "no answer", 10, 9.0))
    pulls.handle(PullSettled(good))
    assert events == []
    pulls.handle(PullEnded(good, None, 30, 1.0))
    assert events == [PullEnded(whole, "no answer", 40, 9.0)]
    pulls.handle(PullSettled(late))
    assert events[1:] == [PullSettled(whole)] and not pulls._open
