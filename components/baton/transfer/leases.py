"""The leases that a prefill engine has granted. It is told the time, and compares no two clocks."""

import secrets
from collections import OrderedDict
from collections.abc import Sequence

from baton.contract import Lease, Peer
from baton.transfer.events import LeaseEnded
from baton.transfer.lease_words import LeaseWords


class LeaseTable:
    """A lease's word stands in `words` from its grant until just before its blocks are freed.

    So a puller that reads the word after the blocks, and finds it, has read the right blocks.
    """

    def __init__(self, peer: Peer, words: LeaseWords, seconds: float) -> None:
        self._peer = peer
        self._words = words
        self._seconds = seconds
        self._open: OrderedDict[int, tuple[Lease, float]] = OrderedDict()  # earliest deadline first

    def __len__(self) -> int:
        return len(self._open)

    def grant(self, blocks: Sequence[int], now: float) -> Lease:
        word = secrets.randbits(63) | 1  # never 0, the cleared value
        lease = Lease(self._peer, word, self._words.take(word), self._seconds, tuple(blocks))
        self._open[word] = lease, now + self._seconds
        return lease

    def renew(self, word: int, now: float) -> None:
        if entry := self._open.pop(word, None):
            self._open[word] = entry[0], now + self._seconds

    def release(self, word: int) -> LeaseEnded | None:
        return self._end(word, expired=False) if word in self._open else None

    def expire(self, now: float) -> list[LeaseEnded]:
        ended = []
        while self._open:
            word, (_, deadline) = next(iter(self._open.items()))
            if deadline > now:
                break
            ended.append(self._end(word, expired=True))
        return ended

    def _end(self, word: int, expired: bool) -> LeaseEnded:
        lease, _ = self._open.pop(word)
        self._words.clear(lease.word_address)
        return LeaseEnded(lease.blocks, expired)
