from baton.contract import BlocksRemoved, BlocksStored
from baton.worker.metrics.cache_mirror import CacheMirror


def stored(hashes, parent=None, **more):
    return BlocksStored(hashes, tuple(t for each in hashes for t in (each, 7)), parent, **more)


def replayed(*events):
    mirror = CacheMirror(block_size=2)
    mirror.apply(events)
    return list(mirror.replay())


def test_a_tree_is_replayed_in_runs_with_parents_first():
    trunk, *branches = replayed(stored((1,)), stored((2, 3), 1), stored((4, 5), 2))
    assert trunk == stored((1, 2))
    assert set(branches) == {stored((3,), 2), stored((4, 5), 2)}


def test_removed_blocks_and_their_orphans_are_left_out_until_they_return():
    events = [stored((1, 2, 3)), BlocksRemoved((2, 99))]
    assert replayed(*events) == [stored((1,))]
    assert replayed(*events, stored((2,), 1)) == [stored((1, 2, 3))]


def test_salts_and_ranks_stay_apart():
    kept = [stored((1,), dp_rank=1), stored((2,), cache_salt="s")]
    assert set(replayed(stored((1,)), *kept, BlocksRemoved((1,)))) == set(kept)
