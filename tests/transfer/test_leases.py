from baton.contract import Peer
from baton.transfer.events import LeaseEnded
from baton.transfer.lease_words import LeaseWords
from baton.transfer.leases import LeaseTable
from baton.transfer.nixl_agent import merged_runs


def table(size=2):
    words = LeaseWords(size)
    return LeaseTable(Peer("here", b"", "DRAM", 0, 0), words, seconds=10), words


def test_a_word_stands_until_its_lease_is_released():
    leases, words = table()
    lease = leases.grant([4, 5], now=0)
    assert words.read(lease.word_address) == lease.word
    assert leases.release(lease.word) == LeaseEnded((4, 5), expired=False)
    assert words.read(lease.word_address) == 0
    assert leases.release(lease.word) is None


def test_renewal_outlasts_a_later_lease():
    leases, _ = table()
    renewed, _ = leases.grant([1], now=0), leases.grant([2], now=1)
    leases.renew(renewed.word, now=9)
    assert leases.expire(now=10.5) == []
    assert leases.expire(now=11) == [LeaseEnded((2,), expired=True)]
    assert leases.expire(now=19) == [LeaseEnded((1,), expired=True)]


def test_late_notices_do_not_touch_the_next_lease_in_the_slot():
    leases, words = table(size=1)
    old = leases.grant([1], now=0)
    leases.expire(now=10)
    new = leases.grant([1], now=10)
    leases.renew(old.word, now=19)
    assert leases.release(old.word) is None
    assert words.read(old.word_address) == new.word != old.word
    assert leases.expire(now=20) == [LeaseEnded((1,), expired=True)]


def test_blocks_merge_only_where_both_sides_are_neighbours():
    runs = merged_runs([3, 4, 5, 9, 10, 11, 2], [0, 1, 2, 3, 7, 8, 9])
    assert runs == [(3, 0, 3), (9, 3, 1), (10, 7, 2), (2, 9, 1)]
