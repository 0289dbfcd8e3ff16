import pytest

from baton.contract import BlocksRemoved, BlocksStored, CacheCleared
from baton.engines.builtin.core.block_hash import event_hash, hash_block, root_hash
from baton.engines.builtin.core.block_pool import BlockPool


def chain(token_ids, salt=None):
    hashes = [root_hash(salt)]
    for start in range(0, len(token_ids), 2):
        hashes.append(hash_block(hashes[-1], token_ids[start : start + 2]))
    return hashes[1:]


def fill(pool, token_ids):
    blocks = pool.allocate(len(token_ids) // 2)
    pool.cache_full_blocks(blocks, chain(token_ids), token_ids, None, None)
    return blocks


def test_a_hash_covers_the_prefix_and_the_salt():
    assert chain([1, 2, 3, 4])[1] != chain([9, 2, 3, 4])[1]
    assert chain([1, 2], "tenant") != chain([1, 2])


def test_event_hashes_are_the_same_in_every_process():
    assert event_hash(chain([1, 2])[0]) == 4925274586366969776


def test_the_least_recently_used_tail_is_evicted_first():
    pool, first, second = BlockPool(4, 2), [1, 2, 3, 4], [5, 6, 7, 8]
    pool.release(fill(pool, first))
    pool.release(fill(pool, second))
    pool.release(pool.hold(pool.find_prefix(chain(first))))
    pool.take_events()
    pool.allocate(1)
    assert pool.take_events() == (BlocksRemoved((event_hash(chain(second)[1]),)),)
    assert [len(pool.find_prefix(chain(each))) for each in (first, second)] == [2, 1]


def test_duplicates_are_published_once_and_cached_once():
    pool = BlockPool(4, 2)
    shorter, longer = fill(pool, [1, 2]), fill(pool, [1, 2, 3, 4])
    first, second = map(event_hash, chain([1, 2, 3, 4]))
    assert pool.take_events() == (
        BlocksStored((first,), (1, 2)),
        BlocksStored((second,), (3, 4), first),
    )
    pool.release(shorter)
    pool.release(longer)
    assert pool.counts() == {"free": 2, "cached": 2, "active": 0, "leased": 0}
    assert (pool.find_prefix(chain([1, 2, 3, 4])), pool.take_events()) == (longer, ())


def test_a_leased_block_is_shared_but_never_evicted():
    pool = BlockPool(3, 2)
    blocks = fill(pool, [1, 2, 3, 4])
    pool.lease(blocks)
    pool.release(blocks)
    shared = pool.hold(pool.find_prefix(chain([1, 2])))
    assert pool.counts() == {"free": 1, "cached": 0, "active": 1, "leased": 1}
    pool.release(shared)
    assert pool.num_available == 1
    pool.release(blocks, leased=True)
    assert pool.counts() == {"free": 1, "cached": 2, "active": 0, "leased": 0}


def test_clearing_spares_what_is_held_and_is_no_eviction():
    pool = BlockPool(6, 2)
    pool.release(fill(pool, [1, 2, 3, 4, 5, 6]))
    held = pool.hold(pool.find_prefix(chain([1, 2])))
    pool.take_events()
    assert pool.clear() == CacheCleared(evicted_blocks=2, held_blocks=1)
    _, second, third = map(event_hash, hashes := chain([1, 2, 3, 4, 5, 6]))
    assert pool.take_events() == (BlocksRemoved((third, second)),)
    assert (pool.find_prefix(hashes), pool.counts()["free"], pool.evictions) == (held, 5, 0)


def test_releasing_twice_is_caught():
    pool = BlockPool(1, 2)
    pool.release(blocks := pool.allocate(1))
    with pytest.raises(AssertionError, match="released twice"):
        pool.release(blocks)
